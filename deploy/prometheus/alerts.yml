# Every host reports the whole database's backlog, so those gauges are taken by their maximum.
# If one Prometheus watches several databases, give each its own job.
# One customer's endpoint is not the operator's to mend, so routes to customers are left out of some.
groups:
  - name: outbox-relay
    rules:
      - alert: RelayHasNoHost
        expr: absent(relay_database_up == 1)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No host is running and connected, so nothing is delivered. Run relay doctor.

      - alert: RelayHostCutOff
        expr: relay_database_up == 0
        for: 2m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the database. Its log says why."

      - alert: RelayProblem
        expr: max by (job, kind) (relay_problems) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "Something is stopped or being dropped: {{ $labels.kind }}. Run relay doctor for the cause."

      - alert: RelaySourceFailing
        expr: max by (job, source) (relay_source_failing) == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "Source {{ $labels.source }} is stopped, or has refused messages. Run relay doctor."

      - alert: RelaySourceBehind
        expr: max by (job, source) (relay_source_lag_seconds) > 300
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "Source {{ $labels.source }} is over 5 minutes behind. Run relay status."

      - alert: RelayOutboxStalled
        expr: max by (job) (relay_outbox_oldest_seconds) > 60
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Messages are not leaving the outbox. Run relay doctor.

      - alert: RelayRouteBehind
        expr: max by (job, route) (relay_waiting_seconds unless relay_paused == 1 unless relay_to_customers == 1) > 300
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.route }} has kept a message waiting for over 5 minutes. Run relay status."

      - alert: RelayDestinationUnreachable
        expr: max by (job, route) (relay_unreachable) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.route }} cannot reach its destination. Its messages are kept."

      - alert: RelayRouteFailing
        expr: max by (job, route) (relay_failing unless relay_paused == 1 unless relay_unreachable == 1) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.route }} fails every attempt. Run relay status for the last error."

      - alert: RelayAttemptsFailing
        expr: >-
          sum by (job, route) (rate(relay_failed_attempts_total[5m]))
          > 0.1 * sum by (job, route) (rate(relay_delivered_total[5m])) + 0.1
          unless on (job, route) relay_to_customers == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Many of {{ $labels.route }}'s attempts fail. Run relay status for the last error."

      - alert: RelayDeadLetters
        expr: max by (job, route) (relay_dead_letters unless relay_to_customers == 1) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.route }} has dead letters, which may hold their keys. Run relay dead list."

      - alert: RelayRoutePaused
        expr: max by (job, route) (relay_paused == 1 and relay_pending > 0)
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.route }} has been paused for an hour, and messages wait for it."

      - alert: RelayUnroutedMessages
        expr: max by (job) (relay_unrouted) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Some messages match no route. Run relay doctor for their topics.

      - alert: RelayWorkersDying
        expr: sum by (job, instance) (increase(relay_worker_exits_total{cause!="stopped"}[15m])) > 2
        labels: {severity: ticket}
        annotations:
          summary: "Workers of {{ $labels.instance }} keep crashing or getting stuck. Its log has their stacks."
