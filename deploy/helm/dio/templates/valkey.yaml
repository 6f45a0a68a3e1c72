{{- if .Values.valkey.enabled }}
{{- $name := printf "%s-valkey" (include "dio.name" .) }}
{{- $storage := include "dio.storage" . }}
{{- if not .Values.valkey.passwordSecret }}
{{- /* No password is made here: a tool that only renders, such as Argo CD, would get a new one each time. */}}
{{- $password := dig "data" "password" "" (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- if not $password }}
{{- fail "the store needs a password: set valkey.passwordSecret to a Secret that has a `password`" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  {{- /* The release has this Secret already, and Helm would delete it if it were left out. */}}
  password: {{ $password }}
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
      {{- if not $storage }}
      volumes:
        - {name: data, emptyDir: {}}
      {{- else }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ $storage }}}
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
