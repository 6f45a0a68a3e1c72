{{- $name := include "dio.name" . }}
{{- $grace := int .Values.streamGraceSeconds }}
{{- /* Nodes go on sending to a Pod for some seconds after its TERM, hence the delay. */}}
{{- $server := dict "host" "0.0.0.0" "port" 8085 "metrics_listen" "0.0.0.0:9090" "watch" true "shutdown_delay" "10s" "shutdown_grace" (printf "%ds" $grace) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  dio.yaml: |
    {{- mergeOverwrite (deepCopy (.Values.config | default dict)) (dict "backends" .Values.backends "server" $server) | toYaml | nindent 4 }}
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
            # For the control socket.
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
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
