backends:
  - {id: gpu-a, url: "http://gpu-a:8000", api_key: "env:ENGINE_KEY"}
  - {id: gpu-b, url: "http://gpu-b:8000", api_key: "env:ENGINE_KEY"}

server:
  listen: ["0.0.0.0:443 tls"]
  tls_cert: /etc/dio/fullchain.pem
  tls_key: /etc/dio/privkey.pem
  admin_listen: 127.0.0.1:8086      # the dashboard and the admin API
  metrics_listen: 0.0.0.0:9085      # for Prometheus; needs no key
  state_file: /var/lib/dio/state
  access_log: /var/log/dio/access.log
  access_log_format: json
  notify: env:WEBHOOK_URL           # told when trouble begins and ends

clients:
  - name: chat                      # people are watching: answer soon, or refuse
    keys: ["env:CHAT_KEY"]
    slo_ms: 5s
  - name: agents                    # no latency budget: they would rather wait
    keys: ["env:AGENTS_KEY"]
    max_concurrent: 64
  - name: jobs                      # waits while the others need the engines
    keys: ["env:JOBS_KEY"]
    priority: batch
    tokens_per_minute: 2000000

security:
  admin_key: env:ADMIN_KEY
