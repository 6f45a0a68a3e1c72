# The gateway judges what is wrong, so these agree with the dashboard, `dio status` and the webhook.
# `promtool test rules alerts.test.yml` checks them.
groups:
  - name: dio
    rules:
      - alert: DioIsDown
        # A target is a gateway if its job is named so, or if it was one in the last day.
        expr: >
          up{job=~"(.*/)?dio"} == 0
          or (up == 0 and on (job, instance) last_over_time(dio_trouble{kind="no_backend"}[1d]))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} does not answer"
      - alert: DioIsMissing
        # A pod that is gone is no target, so it has no `up`.
        expr: absent(dio_trouble)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No gateway reports to Prometheus"
      - alert: DioError
        # One failed request can be trouble for a minute, which should wake nobody.
        expr: dio_trouble{level="error"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has trouble: {{ $labels.kind }}; `dio status` says what"
      - alert: DioWarning
        expr: dio_trouble{level="warn"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has trouble: {{ $labels.kind }}; `dio status` says what"
