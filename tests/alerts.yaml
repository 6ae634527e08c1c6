# For `promtool test rules`: a team that fails raises the alert, and one that does not, does not.
rule_files: [../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'gateway_requests_total{team="a", outcome="ok"}', values: 0+80x20}
      - {series: 'gateway_requests_total{team="a", outcome="error"}', values: 0+20x20}
      - {series: 'gateway_requests_total{team="b", outcome="ok"}', values: 0+99x20}
      - {series: 'gateway_requests_total{team="b", outcome="error"}', values: 0+1x20}
    alert_rule_test:
      - alertname: GatewayErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {team: a, severity: critical}
            exp_annotations: {summary: Over 5% of the requests of team a fail.}
