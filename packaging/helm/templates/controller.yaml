{{- $name := printf "%s-controller" (include "trumpet.name" .) }}
{{- $labels := include "trumpet.labels" (list . "controller") }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  # Monitors reconnect as soon as the controller listens.
  publishNotReadyAddresses: true
  ports:
    - {name: monitors, port: 7474, protocol: UDP}
    - {name: http, port: 7475}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/hooks: {{ toJson .Values.hooks | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: install-key
          {{- include "trumpet.image" . | nindent 10 }}
          # The state directory is below the volume's root, which may be writable for everyone.
          command:
            - sh
            - -ec
            - install -d -m 700 "$TEM_STATE"; test -e "$TEM_STATE/key" || install -m 600 /etc/trumpet/key "$TEM_STATE/key"
          env: &environment
            - {name: TEM_STATE, value: /var/lib/trumpet/state}
          volumeMounts: &mounts
            - {name: state, mountPath: /var/lib/trumpet}
            - {name: secrets, mountPath: /etc/trumpet, readOnly: true}
            - {name: temporary, mountPath: /tmp}
          {{- include "trumpet.securityContext" (list) | nindent 10 }}
      containers:
        - name: tem
          {{- include "trumpet.image" . | nindent 10 }}
          command:
            - tem
            - serve
            - --kubernetes
            - --hooks=/etc/trumpet/hooks
            - --http=0.0.0.0:7475
            - --http-token=/etc/trumpet/http-token
            - --http-name={{ $name }}.{{ .Release.Namespace }}.svc
          args: {{ toJson .Values.controller.extraArgs }}
          env: *environment
          volumeMounts: *mounts
          ports:
            - {name: monitors, containerPort: 7474, protocol: UDP}
            - {name: http, containerPort: 7475}
          readinessProbe:
            tcpSocket: {port: http}
          resources: {{ toJson .Values.controller.resources }}
          {{- include "trumpet.securityContext" (list) | nindent 10 }}
      volumes:
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              - secret: {name: {{ include "trumpet.secretName" . }}}
              - secret: {name: {{ include "trumpet.name" . }}-hooks}
        - {name: temporary, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.controller.storage.className }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.controller.storage.size }}}
