# Every host reports the whole database's backlog, so those gauges are taken by their maximum.
# If one Prometheus watches several databases, give each its own job.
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

      - alert: RelayOutboxStalled
        expr: max by (job) (relay_outbox_oldest_seconds) > 60
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Messages are not leaving the outbox. Run relay doctor.

      - alert: RelayRouteBehind
        expr: max by (job, route) (relay_oldest_seconds unless relay_paused == 1) > 300
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.route }} has owed a message for over 5 minutes. Run relay status."

      - alert: RelayDestinationUnreachable
        expr: max by (job, route) (relay_unreachable) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.route }} cannot reach its destination. Its messages are kept."

      - alert: RelayAttemptsFailing
        expr: >-
          sum by (job, route) (rate(relay_failed_attempts_total[5m]))
          > 0.1 * sum by (job, route) (rate(relay_delivered_total[5m])) + 0.1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Many of {{ $labels.route }}'s attempts fail. Run relay status for the last error."

      - alert: RelayDeadLetters
        expr: max by (job, route) (relay_dead_letters) > 0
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
