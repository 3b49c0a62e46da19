# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a healthy relay is quiet
    interval: 1m
    input_series:
      - {series: 'relay_database_up{job="r",instance="a"}', values: 1x70}
      - {series: 'relay_outbox_oldest_seconds{job="r",instance="a"}', values: 1x70}
      - {series: 'relay_waiting_seconds{job="r",instance="a",route="b"}', values: 20x70}
      - {series: 'relay_pending{job="r",instance="a",route="b"}', values: 9x70}
      - {series: 'relay_paused{job="r",instance="a",route="b"}', values: 0x70}
      - {series: 'relay_unreachable{job="r",instance="a",route="b"}', values: 0x70}
      - {series: 'relay_dead_letters{job="r",instance="a",route="b"}', values: 0x70}
      - {series: 'relay_unrouted{job="r",instance="a"}', values: 0x70}
      - {series: 'relay_delivered_total{job="r",instance="a",route="b"}', values: 0+6000x70}
      - {series: 'relay_failed_attempts_total{job="r",instance="a",route="b"}', values: 0+60x70}
      - {series: 'relay_worker_exits_total{job="r",instance="a",cause="stopped"}', values: 0+1x70}
      - {series: 'relay_failing{job="r",instance="a",route="b"}', values: 0x70}
      - {series: 'relay_source_failing{job="r",instance="a",source="s"}', values: 0x70}
      - {series: 'relay_source_lag_seconds{job="r",instance="a",source="s"}', values: 2x70}
      # A customer's endpoint is down.
      - {series: 'relay_to_customers{job="r",instance="a",route="c"}', values: 1x70}
      - {series: 'relay_waiting_seconds{job="r",instance="a",route="c"}', values: 0+60x70}
      - {series: 'relay_dead_letters{job="r",instance="a",route="c"}', values: 3x70}
      - {series: 'relay_delivered_total{job="r",instance="a",route="c"}', values: 0+60x70}
      - {series: 'relay_failed_attempts_total{job="r",instance="a",route="c"}', values: 0+60x70}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 65m, exp_samples: []}

  - name: each fault raises its alert, and a paused route is not also behind
    interval: 1m
    input_series:
      - {series: 'relay_database_up{job="r",instance="a"}', values: 0x70}
      - {series: 'relay_outbox_oldest_seconds{job="r",instance="a"}', values: 0+60x70}
      - {series: 'relay_waiting_seconds{job="r",instance="a",route="b"}', values: 0+60x70}
      - {series: 'relay_waiting_seconds{job="r",instance="a",route="p"}', values: 0+60x70}
      - {series: 'relay_pending{job="r",instance="a",route="p"}', values: 9x70}
      - {series: 'relay_paused{job="r",instance="a",route="p"}', values: 1x70}
      - {series: 'relay_unreachable{job="r",instance="a",route="b"}', values: 1x70}
      - {series: 'relay_dead_letters{job="r",instance="a",route="b"}', values: 1x70}
      - {series: 'relay_unrouted{job="r",instance="a"}', values: 4x70}
      - {series: 'relay_delivered_total{job="r",instance="a",route="b"}', values: 0+60x70}
      - {series: 'relay_failed_attempts_total{job="r",instance="a",route="b"}', values: 0+60x70}
      - {series: 'relay_worker_exits_total{job="r",instance="a",cause="crashed"}', values: 0+1x70}
      - {series: 'relay_failing{job="r",instance="a",route="f"}', values: 1x70}
      - {series: 'relay_problems{job="r",instance="a",kind="intake"}', values: 1x70}
      - {series: 'relay_source_failing{job="r",instance="a",source="s"}', values: 1x70}
      - {series: 'relay_source_lag_seconds{job="r",instance="a",source="s"}', values: 0+60x70}
    promql_expr_test:
      - expr: count by (alertname, route) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="RelayHasNoHost"}', value: 1}
          - {labels: '{alertname="RelayHostCutOff"}', value: 1}
          - {labels: '{alertname="RelayOutboxStalled"}', value: 1}
          - {labels: '{alertname="RelayRouteBehind",route="b"}', value: 1}
          - {labels: '{alertname="RelayDestinationUnreachable",route="b"}', value: 1}
          - {labels: '{alertname="RelayAttemptsFailing",route="b"}', value: 1}
          - {labels: '{alertname="RelayDeadLetters",route="b"}', value: 1}
          - {labels: '{alertname="RelayRoutePaused",route="p"}', value: 1}
          - {labels: '{alertname="RelayUnroutedMessages"}', value: 1}
          - {labels: '{alertname="RelayWorkersDying"}', value: 1}
          - {labels: '{alertname="RelayRouteFailing",route="f"}', value: 1}
          - {labels: '{alertname="RelayProblem"}', value: 1}
          - {labels: '{alertname="RelaySourceFailing"}', value: 1}
          - {labels: '{alertname="RelaySourceBehind"}', value: 1}
