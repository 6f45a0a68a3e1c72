rule_files: [alerts.yml]
tests:
  - name: a night job's queue, one failed request and another program's outage fire nothing
    interval: 1m
    input_series:
      - {series: 'up{job="dio", instance="a"}', values: 1x60}
      - {series: 'up{job="audio", instance="b"}', values: 0x60}
      - {series: 'dio_queue_depth{job="dio", instance="a"}', values: 500x60}
      - {series: 'dio_batch_queue_depth{job="dio", instance="a"}', values: 499x60}
      - {series: 'dio_trouble{job="dio", instance="a", kind="waiting", level="warn"}', values: 0x60}
      - {series: 'dio_trouble{job="dio", instance="a", kind="failing", level="error"}', values: 0x9 1 1 0x49}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}
  - name: trouble that lasts fires by its level
    interval: 1m
    input_series:
      - {series: 'dio_trouble{instance="a", kind="no_backend", level="error"}', values: 1x10}
      - {series: 'dio_trouble{instance="a", kind="stuck", level="warn"}', values: 2x10}
    promql_expr_test:
      - expr: count by (alertname, kind, severity) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="DioError", kind="no_backend", severity="critical"}', value: 1}
          - {labels: '{alertname="DioWarning", kind="stuck", severity="warning"}', value: 1}
  - name: a gateway that is down fires, under any job's name
    interval: 1m
    input_series:
      - {series: 'up{job="dio", instance="never-up"}', values: 0x30}
      - {series: 'up{job="llm", instance="a"}', values: 1x4 0x25}
      - {series: 'dio_trouble{job="llm", instance="a", kind="no_backend", level="error"}', values: 0x4 stale}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="DioIsDown", instance="never-up"}', value: 1}
          - {labels: '{alertname="DioIsDown", instance="a"}', value: 1}
          - {labels: '{alertname="DioIsMissing"}', value: 1}
