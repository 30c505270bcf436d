{{- if not .Values.existingSecret }}
{{- $stored := (lookup "v1" "Secret" .Release.Namespace (include "trumpet.secretName" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "trumpet.secretName" . }}
  labels: {{- include "trumpet.labels" (list . "controller") | nindent 4 }}
  annotations:
    # The controller's volume outlives the release, and has a copy of the key.
    helm.sh/resource-policy: keep
data:
  key: {{ get $stored "key" | default (printf "trumpet-key-1 %s\n" (randBytes 32 | sha256sum) | b64enc) }}
  http-token: {{ get $stored "http-token" | default (randAlphaNum 32 | b64enc) }}
---
{{- end }}
{{- $hooks := "" }}
{{- range $name, $target := .Values.hooks }}
{{- $hooks = printf "%s%s=%s\n" $hooks $name $target }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "trumpet.name" . }}-hooks
  labels: {{- include "trumpet.labels" (list . "controller") | nindent 4 }}
data:
  hooks: {{ $hooks | b64enc | quote }}
