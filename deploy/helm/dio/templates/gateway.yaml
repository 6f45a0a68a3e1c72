{{- $name := include "dio.name" . }}
{{- $grace := int .Values.streamGraceSeconds }}
{{- $config := deepCopy (.Values.config | default dict) }}
{{- $security := $config.security | default dict }}
{{- $env := .Values.env | default dict }}
{{- if .Values.clientKeySecret }}
{{- $keys := $security.client_keys | default list }}
{{- $keys = ternary $keys (list $keys) (kindIs "slice" $keys) }}
{{- $_ := set $config "security" (set $security "client_keys" (append $keys "env:CLIENT_KEY")) }}
{{- end }}
{{- $isOpen := has "true" (list (toString $security.allow_anonymous) (toString $env.DIO_ALLOW_ANONYMOUS)) }}
{{- if not (or $security.client_keys $config.clients $env.DIO_CLIENT_KEYS $isOpen) }}
{{- fail "every Pod of the cluster could use the engines: set clientKeySecret, config.clients or config.security.client_keys, or else config.security.allow_anonymous=true" }}
{{- end }}
{{- $host := ($config.server | default dict).host | default "0.0.0.0" | trimAll "[]" }}
{{- $metrics := printf (ternary "[%s]:9090" "%s:9090" (contains ":" $host)) $host }}
{{- /* Nodes go on sending to a Pod for some seconds after its TERM, hence the delay. */}}
{{- $server := dict "host" $host "port" 8085 "metrics_listen" $metrics "watch" true "shutdown_delay" "10s" "shutdown_grace" (printf "%ds" $grace) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  dio.yaml: |
    {{- mergeOverwrite $config (dict "backends" .Values.backends "server" $server) | toYaml | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "dio.gateway" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "dio.gateway" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      # Longer than shutdown_delay and shutdown_grace together.
      terminationGracePeriodSeconds: {{ add $grace 30 }}
      # A Service named dio would otherwise set DIO_PORT.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "dio.gateway" . | nindent 14 }}
      containers:
        - name: dio
          image: {{ .Values.image.repository }}:{{ include "dio.text" (.Values.image.tag | default .Chart.AppVersion) }}
          args: [serve, --config, /etc/dio/dio.yaml]
          {{- with .Values.envSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          env:
            - {name: STATE_DIRECTORY, value: /var/lib/dio}
            {{- with .Values.clientKeySecret }}
            - name: CLIENT_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: client-key}
            {{- end }}
            {{- with .Values.adminKeySecret }}
            - name: DIO_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: admin-key}
            {{- end }}
            {{- if .Values.valkey.enabled }}
            - {{- include "dio.password" . | nindent 14 }}
            - name: DIO_CLUSTER_URL
              value: redis://:$(VALKEY_PASSWORD)@{{ $name }}-valkey:6379
            {{- end }}
            {{- range $variable, $value := .Values.env }}
            - {name: {{ quote $variable }}, value: {{ include "dio.text" $value | quote }}}
            {{- end }}
          ports:
            - {name: http, containerPort: 8085}
            - {name: metrics, containerPort: 9090}
          # Not /health: it fails with the backends, which restarting the gateway cannot mend.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "dio.confined" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/dio}
            # A Pod's own copy of usage and owners. The store keeps them when the Pod goes.
            - {name: state, mountPath: /var/lib/dio}
            # For the control socket.
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "dio.gateway" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "dio.gateway" . | nindent 6 }}
