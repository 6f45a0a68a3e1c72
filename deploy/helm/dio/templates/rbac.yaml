{{- $name := include "dio.name" . }}
{{- /* For each namespace, the ways in which backends are discovered there. */}}
{{- $needs := dict }}
{{- range $backend := .Values.backends }}
{{- if and (kindIs "string" $backend) (contains "discover=" (toString $backend)) }}
{{- fail "write a backend with `discover` as a mapping, such as {url: URL, discover: service}" }}
{{- end }}
{{- if and (kindIs "map" $backend) (has $backend.discover (list "service" "inference_pool")) }}
{{- $host := regexReplaceAll "^([a-z]+://)?([^:/]+).*$" (required "a backend with `discover` needs `url`" $backend.url) "${2}" | splitList "." }}
{{- $namespace := rest $host | first | default $.Release.Namespace }}
{{- $_ := set $needs $namespace (append (get $needs $namespace | default list) $backend.discover) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
automountServiceAccountToken: {{ not (empty $needs) }}
{{- range $namespace, $ways := $needs }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-{{ $.Release.Namespace }}
  namespace: {{ quote $namespace }}
rules:
  {{- if has "service" $ways }}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- end }}
  {{- if has "inference_pool" $ways }}
  - {apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-{{ $.Release.Namespace }}
  namespace: {{ quote $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ $.Release.Namespace }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
