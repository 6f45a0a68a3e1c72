{{- if .Values.valkey.enabled }}
{{- $name := printf "%s-valkey" (include "dio.name" .) }}
{{- if not .Values.valkey.passwordSecret }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  {{- /* An upgrade keeps the password that running Pods have. */}}
  password: {{ dig "data" "password" (randAlphaNum 32 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) }}
---
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "dio.valkey" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "dio.valkey" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 999, fsGroup: 999}
      containers:
        - name: valkey
          image: {{ .Values.valkey.image }}
          command: [valkey-server]
          # A snapshot that fails must not stop the gateways from sharing.
          args: [--requirepass, $(VALKEY_PASSWORD), --dir, /data, --save, "60 1", --stop-writes-on-bgsave-error, "no"]
          env:
            - {{- include "dio.password" . | nindent 14 }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources: {{ toJson .Values.valkey.resources }}
          securityContext: {{- include "dio.confined" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
      {{- if not .Values.valkey.storage }}
      volumes:
        - {name: data, emptyDir: {}}
      {{- else }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ .Values.valkey.storage }}}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {{- include "dio.valkey" . | nindent 4 }}
  ports:
    - {name: valkey, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels: {{- include "dio.valkey" . | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "dio.gateway" . | nindent 14 }}
{{- end }}
