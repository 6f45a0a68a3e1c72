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

# A Secret whose `client-key` clients must send. Without it, `config` needs `clients` or
# `security.client_keys`, or else `security.allow_anonymous: true` to serve every Pod of the cluster.
clientKeySecret: ""
# A Secret with an `admin-key`. The PodMonitor sends it, and so gets the series of each client too.
adminKeySecret: ""

# The rest of dio.yaml, but for what the chart sets: backends, port, metrics_listen, watch and the
# shutdown times. A change is applied without a restart, but for `host`.
config:
  server:
    # "::" for Pods that have IPv6. It takes IPv4 too, and the metrics follow it.
    host: 0.0.0.0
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
  # A Secret with a `password` of letters and digits. Required.
  passwordSecret: ""
  # The volume on which usage and owners outlast the store's Pod; "" for none.
  # Kubernetes does not let it change after the install.
  storage: 1Gi
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}

# A PodMonitor and alerts, where the Prometheus Operator is installed.
monitoring:
  enabled: true
  labels: {}
