image:
  # Build it from deploy/Dockerfile.
  repository: dio
  # The default is the chart's appVersion.
  tag: ""
  pullSecrets: []

replicas: 2

# As in dio.yaml. The gateways may read only what these need, and only in their namespaces.
backends:
  - {id: vllm, url: "http://vllm:8000", discover: service}

# The rest of dio.yaml, but for what the chart sets: backends, host, port, metrics_listen, watch and
# the shutdown times. A change is applied without a restart.
config:
  server:
    passthrough: known

# A Secret whose entries become variables, for `env:NAME` in the config.
envSecret: ""
# More variables, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

# A Pod that is leaving finishes its streams for this long.
streamGraceSeconds: 900

service:
  type: ClusterIP
  port: 8085

resources:
  requests: {cpu: 500m, memory: 256Mi}
  # Above buffered_bytes_cap, which is 1 GiB.
  limits: {memory: 2Gi}
nodeSelector: {}
tolerations: []

valkey:
  # For a store of your own, turn this off and put DIO_CLUSTER_URL in envSecret.
  enabled: true
  image: valkey/valkey:8.1-alpine
  # A Secret with a `password` of letters and digits. The default is one that the chart makes.
  passwordSecret: ""
  # With a size, such as 1Gi, usage outlasts the store's Pod. All else is made again.
  # Kubernetes does not let it change after the install.
  storage: ""
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}

# A PodMonitor and alerts, where the Prometheus Operator is installed.
monitoring:
  enabled: true
  labels: {}
