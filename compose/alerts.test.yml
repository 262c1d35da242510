# promtool test rules alerts.test.yml. In each case the group "bad" must fire, and "good" must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'brokerlab_dead_letters{group="bad", instance="a"}', values: 0 1 1 0}
      - {series: 'brokerlab_dead_letters{group="bad", instance="b"}', values: 0 1 1 0}
      - {series: 'brokerlab_dead_letters{group="good"}', values: 0x3}
    alert_rule_test:
      - alertname: DeadLettersWaiting
        eval_time: 2m
        exp_alerts:
          - {exp_labels: {group: bad}, exp_annotations: {summary: bad has dead letters that are not redriven}}
      - {alertname: DeadLettersWaiting, eval_time: 3m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'brokerlab_backlog{group="bad", shard="0"}', values: 0+30x20}
      - {series: 'brokerlab_backlog{group="bad", shard="1"}', values: 0+30x20}
      - {series: 'brokerlab_backlog{group="good", shard="0"}', values: 9000-100x20}
      - {series: 'brokerlab_backlog{group="small", shard="0", instance="a"}', values: 70+1x20}
      - {series: 'brokerlab_backlog{group="small", shard="0", instance="b"}', values: 70+1x20}
    alert_rule_test:
      - {alertname: BacklogGrowing, eval_time: 8m, exp_alerts: []}
      - alertname: BacklogGrowing
        eval_time: 15m
        exp_alerts:
          - {exp_labels: {group: bad}, exp_annotations: {summary: The backlog of bad keeps growing}}

  - interval: 1m
    input_series:
      - {series: 'brokerlab_oldest_age_seconds{group="bad", shard="3"}', values: 0+60x10}
      - {series: 'brokerlab_stalled_seconds{group="queue", shard="0"}', values: 0+60x10}
      - {series: 'brokerlab_oldest_age_seconds{group="good", shard="0"}', values: 20x10}
    alert_rule_test:
      - {alertname: EventTooOld, eval_time: 4m, exp_alerts: []}
      - alertname: EventTooOld
        eval_time: 6m
        exp_alerts:
          - {exp_labels: {group: bad}, exp_annotations: {summary: An event has waited for bad for over 5 minutes}}
          - {exp_labels: {group: queue}, exp_annotations: {summary: An event has waited for queue for over 5 minutes}}

  - interval: 1m
    input_series:
      - {series: 'brokerlab_failed_total{group="bad"}', values: 0+10x15}
      - {series: 'brokerlab_handled_total{group="bad"}', values: 0+90x15}
      - {series: 'brokerlab_failed_total{group="good"}', values: 0+1x15}
      - {series: 'brokerlab_handled_total{group="good"}', values: 0+99x15}
      - {series: 'brokerlab_failed_total{group="idle"}', values: 0x15}
      - {series: 'brokerlab_handled_total{group="idle"}', values: 0x15}
    alert_rule_test:
      - alertname: ErrorRateHigh
        eval_time: 10m
        exp_alerts:
          - {exp_labels: {group: bad}, exp_annotations: {summary: Over 5% of the attempts of bad fail}}

  - interval: 1m
    input_series:
      - {series: 'brokerlab_consumers{group="bad"}', values: 2 0 0 0 0}
      - {series: 'brokerlab_consumers{group="good"}', values: 2 2 2 0 0}
      - {series: 'brokerlab_group_visible{group="bad"}', values: 1 0 0 0 0}
      - {series: 'brokerlab_group_visible{group="good", instance="a"}', values: 0x4}
      - {series: 'brokerlab_group_visible{group="good", instance="b"}', values: 1x4}
    alert_rule_test:
      - alertname: NoConsumer
        eval_time: 4m
        exp_alerts:
          - {exp_labels: {group: bad}, exp_annotations: {summary: bad has no consumer}}
      - alertname: GroupNotVisible
        eval_time: 4m
        exp_alerts:
          - exp_labels: {group: bad}
            exp_annotations: {summary: "The broker does not tell of bad, so its other alerts cannot fire"}

  - interval: 1m
    input_series:
      - {series: 'brokerlab_holding_seconds{group="bad"}', values: 0+60x5}
      - {series: 'brokerlab_holding_seconds{group="good"}', values: 5 65 stale}
      - {series: 'brokerlab_skipped_total{group="bad"}', values: 0 0 60 60 60}
      - {series: 'brokerlab_skipped_total{group="good"}', values: 0x4}
    alert_rule_test:
      - {alertname: HoldingForAnOutage, eval_time: 2m, exp_alerts: []}
      - alertname: HoldingForAnOutage
        eval_time: 3m
        exp_alerts:
          - {exp_labels: {group: bad}, exp_annotations: {summary: Every handler call of bad has failed for over 2 minutes}}
      - alertname: EventsRemovedUnread
        eval_time: 3m
        exp_alerts:
          - {exp_labels: {group: bad}, exp_annotations: {summary: The broker removed events that bad had not read}}
