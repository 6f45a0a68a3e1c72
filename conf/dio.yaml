# Settings of the dio gateway. Only `backends` is required.
#
# `dio check-config FILE` checks this file, `dio reload` applies it, and
# `dio config` prints every setting. A flag or a DIO_* variable beats the file.

backends:
  # The engine and its models are discovered.
  - id: local
    url: http://127.0.0.1:8000
  #- id: gpu-b
  #  url: https://gpu-b.internal:8443
  #  # A key is written in place, or as env:NAME, or as file:PATH.
  #  api_key: env:GPU_KEY
  #  max_conns: 64
  #- id: spare
  #  url: unix:/run/llama/llama.sock
  #  backup: true
  ## Started for its first request, and stopped when another backend of its device is needed.
  #- url: 127.0.0.1:8003
  #  models: [coder]
  #  devices: [gpu0]
  #  on_demand: {start: systemctl start engine@coder, stop: systemctl stop engine@coder}

server:
  # 0.0.0.0 serves the network. Set `client_keys` first.
  host: 127.0.0.1
  port: 8085
  # Only reads and known inference reach an engine. List other paths in `passthrough_allow`.
  passthrough: known
  #tls_cert: /etc/dio/fullchain.pem
  #tls_key: /etc/dio/privkey.pem
  ## Reload when this file, a key or a certificate changes.
  #watch: true
  ## Keep what was learned across restarts.
  #state_file: /var/lib/dio/state
  ## A webhook that is told of trouble, and of quotas that run out.
  #notify: file:/etc/dio/webhook.url
  #first_token_timeout: 5m
  #stall_timeout: 60s
  #body_size_cap_bytes: 64m

models:
  #default: meta-llama/Llama-3.2-3B-Instruct
  #aliases:
  #  small: meta-llama/Llama-3.2-3B-Instruct
  #  # `*` stands for any text. A name that a backend serves stays its own.
  #  claude-*: meta-llama/Llama-3.2-3B-Instruct
  #  # Defaults fill what a request leaves unset.
  #  exact:
  #    model: meta-llama/Llama-3.2-3B-Instruct
  #    defaults: {temperature: 0}
  ## For a million tokens, in any one currency.
  #prices:
  #  meta-llama/Llama-3.2-3B-Instruct: {input: 0.20, cached: 0.02, output: 0.80}

scheduler:
  strategy: phased
  ## A header that names the conversation, if clients send one.
  #session_header: x-session-id

admission:
  ## Shed requests whose first token would come later than this.
  #slo_ms: 2s

# Teams, each with its own key from `dio key NAME`.
clients:
  #- name: desk
  #  keys: [file:/etc/dio/desk.key]
  #- name: night
  #  keys: [file:/etc/dio/night.key]
  #  priority: batch
  #  tokens_per_minute: 2000000
  ## People whose token has one of these groups.
  #- name: research
  #  groups: [ml, data]
  #  quota: {cost: 400, per: month}
  #  each_user: {requests_per_minute: 60}

security:
  #client_keys:
  #  - file:/etc/dio/client.key
  #admin_key: file:/etc/dio/admin.key
  ## The issuer whose signed tokens name people.
  #jwt: {issuer: "https://sso.example.com", audience: dio}
  #allowed_origins: [https://chat.example.com]
  #address_rules: [allow 10.0.0.0/8, deny all]
  #auth_basic: /etc/dio/htpasswd
  #limit_req: [10/s]
