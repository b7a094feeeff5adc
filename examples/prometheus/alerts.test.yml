# promtool test rules alerts.test.yml
# Each test has a series that must fire and one that must not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'paceline_headroom_ratio{pool="falling", budget="input_tokens"}', values: 1-0.05x15 }
      - { series: 'paceline_headroom_ratio{pool="steady", budget="input_tokens"}', values: 0.3x15 }
      - { series: 'paceline_headroom_ratio{pool="paced", budget="input_tokens"}', values: 0.08-0.005x15 }
    alert_rule_test:
      - { alertname: PacelineHeadroomWillRunOutSoon, eval_time: 5m, exp_alerts: [] }
      - alertname: PacelineHeadroomWillRunOutSoon
        eval_time: 14m
        exp_alerts:
          - exp_labels: { severity: warning, pool: falling, budget: input_tokens }
            exp_annotations: { summary: "falling: input_tokens headroom will run out within 10 minutes" }

  - interval: 1m
    input_series:
      - { series: 'paceline_queue_seconds_bucket{pool="a", priority="normal", le="15.0"}', values: 0+1x20 }
      - { series: 'paceline_queue_seconds_bucket{pool="a", priority="normal", le="30.0"}', values: 0+9x20 }
      - { series: 'paceline_queue_seconds_bucket{pool="a", priority="normal", le="+Inf"}', values: 0+9x20 }
      - { series: 'paceline_queue_seconds_bucket{pool="b", priority="background", le="30.0"}', values: 0x20 }
      - { series: 'paceline_queue_seconds_bucket{pool="b", priority="background", le="+Inf"}', values: 0+9x20 }
    alert_rule_test:
      - alertname: PacelineCallsWaitLong
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, pool: a }
            exp_annotations: { summary: "a: calls wait over 15 s; run paceline diagnose" }

  - interval: 1m
    input_series:
      - { series: 'paceline_calls_total{pool="a"}', values: 0+100x10 }
      - { series: 'paceline_refusals_total{pool="a", cause="requests"}', values: 0+10x10 }
      - { series: 'paceline_calls_total{pool="b"}', values: 0+100x10 }
      - { series: 'paceline_refusals_total{pool="b", cause="requests"}', values: 0+1x10 }
    alert_rule_test:
      - alertname: PacelineManyRefusals
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, pool: a }
            exp_annotations: { summary: "a: over 5 refusals per 100 calls; run paceline diagnose" }

  - interval: 1m
    input_series:
      - { series: 'paceline_refusals_total{organization="new", cause="spend_cap"}', values: _x9 1x2 }
      - { series: 'paceline_refusals_total{organization="old", cause="spend_cap"}', values: 1x11 }
    alert_rule_test:
      - alertname: PacelineSpendCapReached
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, organization: new, cause: spend_cap }
            exp_annotations: { summary: new has reached its spend cap; waiting does not help }

  - interval: 1m
    input_series:
      - { series: 'paceline_outside_ratio{pool="a", budget="requests"}', values: 0.4x15 }
      - { series: 'paceline_outside_ratio{pool="b", budget="requests"}', values: 0.1x15 }
      - { series: 'paceline_dead_letters{instance="a"}', values: 0x10 1x5 }
      - { series: 'paceline_dead_letters{instance="b"}', values: 3x15 }
      - { series: 'paceline_journal_healthy{instance="a"}', values: 1x5 0x10 }
      - { series: 'paceline_journal_healthy{instance="b"}', values: 1x15 }
    alert_rule_test:
      - alertname: PacelineOutsideTraffic
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: info, pool: a, budget: requests }
            exp_annotations: { summary: "a: clients that bypass the gateway take over 25% of requests" }
      - alertname: PacelineNewDeadLetters
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: Calls ran out of attempts or time; run paceline dead-letters list }
      - alertname: PacelineJournalFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: The journal is losing rows; run paceline status }

  - interval: 1m
    input_series:
      - { series: 'paceline_fleet_degraded{instance="cut-off"}', values: 0x5 1x5 }
      - { series: 'paceline_fleet_degraded{instance="failing-over"}', values: 0x9 1 }
    alert_rule_test:
      - alertname: PacelineFleetDegraded
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: cut-off }
            exp_annotations: { summary: "Redis does not answer, so this node keeps to its share of the quota" }

  - interval: 1m
    input_series:
      - { series: 'paceline_tenant_spent_usd{tenant="runaway", period="day"}', values: 0+1x15 }
      - { series: 'paceline_tenant_budget_usd{tenant="runaway", period="day"}', values: 10x15 }
      - { series: 'paceline_tenant_spent_usd{tenant="unbounded", period="day"}', values: 0+100x15 }
    alert_rule_test:
      - { alertname: PacelineTenantBudgetNearlySpent, eval_time: 7m, exp_alerts: [] }
      - alertname: PacelineTenantBudgetNearlySpent
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: warning, tenant: runaway, period: day }
            exp_annotations: { summary: runaway has spent over 80% of its budget for the day }
      - alertname: PacelineTenantBudgetSpent
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, tenant: runaway, period: day }
            exp_annotations: { summary: "runaway has spent its budget for the day, so its calls are refused" }

  - interval: 1m
    input_series:
      - { series: 'paceline_reload_failed{instance="a"}', values: 0 1 }
    alert_rule_test:
      - { alertname: PacelineReloadFailed, eval_time: 0m, exp_alerts: [] }
      - alertname: PacelineReloadFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "A reload failed, so older settings and tokens are in use; see the log" }
