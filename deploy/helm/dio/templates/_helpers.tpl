{{- define "dio.name" -}}
{{ .Release.Name | trunc 45 | trimSuffix "-" }}
{{- end }}

{{- define "dio.gateway" -}}
app.kubernetes.io/name: dio
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "dio.valkey" -}}
app.kubernetes.io/name: dio-valkey
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "dio.password" -}}
name: VALKEY_PASSWORD
valueFrom:
  secretKeyRef:
    name: {{ .Values.valkey.passwordSecret | default (printf "%s-valkey" (include "dio.name" .)) }}
    key: password
{{- end }}

{{- /* The size of the store's volume. Kubernetes lets no running StatefulSet gain one. */}}
{{- define "dio.storage" -}}
{{- $running := lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-valkey" (include "dio.name" .)) }}
{{- if or (not $running) $running.spec.volumeClaimTemplates }}{{ .Values.valkey.storage | default "" }}{{ end }}
{{- end }}

{{- define "dio.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
runAsNonRoot: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- /* Helm reads every number as a float, and would print a large one with an exponent. */}}
{{- define "dio.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end }}
