# Every consumer and exporter reports the same figures from the broker, so those are combined with max.
groups:
  - name: brokerlab
    rules:
      - record: group:brokerlab_backlog:sum
        expr: sum by (lane, topic, group) (max by (lane, topic, group, shard) (brokerlab_backlog))

      - alert: DeadLettersWaiting
        expr: max by (lane, topic, group) (brokerlab_dead_letters) > 0
        annotations:
          summary: "{{ $labels.group }} has dead letters that are not redriven"

      - alert: BacklogGrowing
        expr: group:brokerlab_backlog:sum > 100 and deriv(group:brokerlab_backlog:sum[5m]) > 0
        for: 10m
        annotations:
          summary: "The backlog of {{ $labels.group }} keeps growing"

      - alert: EventTooOld
        # Where a queue does not tell an age, the time with no progress is the least that it can be.
        expr: >-
          max by (lane, topic, group) (brokerlab_oldest_age_seconds) > 300
          or max by (lane, topic, group) (brokerlab_stalled_seconds) > 300
        annotations:
          summary: "An event has waited for {{ $labels.group }} for over 5 minutes"

      - alert: ErrorRateHigh
        expr: >-
          sum by (lane, topic, group) (rate(brokerlab_failed_total[5m]))
          / sum by (lane, topic, group) (rate(brokerlab_failed_total[5m]) + rate(brokerlab_handled_total[5m]))
          > 0.05
        for: 5m
        annotations:
          summary: "Over 5% of the attempts of {{ $labels.group }} fail"

      - alert: HoldingForAnOutage
        expr: max by (lane, topic, group) (brokerlab_holding_seconds) > 120
        annotations:
          summary: "Every handler call of {{ $labels.group }} has failed for over 2 minutes"

      - alert: EventsRemovedUnread
        expr: sum by (lane, topic, group) (increase(brokerlab_skipped_total[15m])) > 0
        annotations:
          summary: "The broker removed events that {{ $labels.group }} had not read"

      - alert: NoConsumer
        expr: max by (lane, topic, group) (brokerlab_consumers) == 0
        for: 2m
        annotations:
          summary: "{{ $labels.group }} has no consumer"

      - alert: GroupNotVisible
        expr: max by (lane, topic, group) (brokerlab_group_visible) == 0
        for: 2m
        annotations:
          summary: "The broker does not tell of {{ $labels.group }}, so its other alerts cannot fire"
