{{/* Short enough for a suffix and a StatefulSet's revision label. */}}
{{- define "trumpet.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "trumpet.secretName" -}}
{{ .Values.existingSecret | default (printf "%s-keys" (include "trumpet.name" .)) }}
{{- end }}

{{/* Takes a list of the root context and the component. */}}
{{- define "trumpet.labels" -}}
app.kubernetes.io/name: trumpet
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "trumpet.image" -}}
image: "{{ required "set image.repository to the image that you built" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes the list of capabilities to keep. */}}
{{- define "trumpet.securityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: {{ toJson . }}
{{- end }}
