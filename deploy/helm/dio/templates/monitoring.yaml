{{- if and .Values.monitoring.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "dio.name" . }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "dio.gateway" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      {{- with .Values.adminKeySecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: admin-key}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "dio.name" . }}
  labels: {{ toJson .Values.monitoring.labels }}
spec: {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
