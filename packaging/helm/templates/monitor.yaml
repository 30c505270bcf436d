{{- $labels := include "trumpet.labels" (list . "monitor") }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "trumpet.name" . }}-monitor
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.monitor.nodeSelector }}
      tolerations: {{ toJson .Values.monitor.tolerations }}
      priorityClassName: {{ .Values.monitor.priorityClassName | quote }}
      securityContext:
        # Kubernetes makes added capabilities effective only for this user.
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tpm
          {{- include "trumpet.image" . | nindent 10 }}
          command:
            - tpm
            - run
            - --controller={{ include "trumpet.name" . }}-controller.{{ .Release.Namespace }}.svc:7474
            - --key=/etc/trumpet/key
            - --name=$(NODE_NAME)
            - --no-promiscuous
            {{- range .Values.monitor.interfaces }}
            - {{ printf "--interface=%s" . | quote }}
            {{- end }}
          args: {{ toJson .Values.monitor.extraArgs }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          volumeMounts:
            - {name: key, mountPath: /etc/trumpet, readOnly: true}
          resources: {{ toJson .Values.monitor.resources }}
          {{- include "trumpet.securityContext" (list "NET_RAW" "BPF" "NET_BROADCAST") | nindent 10 }}
      volumes:
        - name: key
          secret:
            secretName: {{ include "trumpet.secretName" . }}
            defaultMode: 0400
            items: [{key: key, path: key}]
