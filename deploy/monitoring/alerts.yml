groups:
  - name: dio
    rules:
      - alert: DioNoBackend
        expr: max by (job, instance) (dio_backend_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no backend that can serve"
      - alert: DioModelHasNoBackend
        expr: dio_model_backends == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no backend that can serve {{ $labels.model }}"
      - alert: DioBackendOut
        expr: dio_backend_up == 0 unless ignoring (state) dio_backend_state{state=~"drained|disabled"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} is out; `dio status` gives the reason"
      - alert: DioRequestsFail
        expr: >
          sum by (job, instance) (rate(dio_requests_total{outcome=~"failed|timeout|no_backend"}[5m]))
          / sum by (job, instance) (rate(dio_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail on {{ $labels.instance }}"
      - alert: DioSheds
        expr: >
          sum by (job, instance, model) (rate(dio_shed_total[5m]))
          / sum by (job, instance, model) (rate(dio_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} are shed"
      - alert: DioQueueStands
        # Batch work is meant to wait, and so are models that take turns in memory.
        expr: dio_queue_depth - dio_batch_queue_depth - dio_wake_queue_depth > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} has not emptied for 10 minutes"
      - alert: DioBackendSlowedDown
        expr: >
          dio_learned_decode_seconds
          > 2 * quantile_over_time(0.5, dio_learned_decode_seconds[1d])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} decodes {{ $labels.model }} at under half its usual speed"
      - alert: DioIsAlone
        expr: dio_cluster_shared == 0 and dio_cluster_gateways > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store; `dio status` gives the reason"
      - alert: DioChangeFailed
        expr: increase(dio_changes_total{result="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} failed on {{ $labels.instance }}, which runs on as before"
      - alert: DioAccessLogDropsLines
        expr: increase(dio_access_log_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The access log of {{ $labels.instance }} is stuck or cannot be written"
