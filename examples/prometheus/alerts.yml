# Example alerts for Paceline. List this file under rule_files in prometheus.yml, and adjust the thresholds.
groups:
  - name: paceline
    rules:
      - alert: PacelineHeadroomWillRunOutSoon
        # Silent once the budget is spent: paced traffic rests there, and the queue's alert takes over.
        expr: predict_linear(paceline_headroom_ratio[5m], 600) < 0 and paceline_headroom_ratio > 0.1 < 0.6
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pool }}: {{ $labels.budget }} headroom will run out within 10 minutes"

      - alert: PacelineCallsWaitLong
        expr: >
          histogram_quantile(0.95,
            sum without (priority) (rate(paceline_queue_seconds_bucket{priority!="background"}[5m]))) > 15
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pool }}: calls wait over 15 s; run paceline diagnose"

      - alert: PacelineReloadFailed
        expr: paceline_reload_failed == 1
        labels: { severity: warning }
        annotations:
          summary: "A reload failed, so older settings and tokens are in use; see the log"

      - alert: PacelineManyRefusals
        expr: sum without (cause) (rate(paceline_refusals_total[5m])) / rate(paceline_calls_total[5m]) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pool }}: over 5 refusals per 100 calls; run paceline diagnose"

      - alert: PacelineSpendCapReached
        # The series begins at 1 with the first refusal, which increase() alone would miss.
        expr: >
          increase(paceline_refusals_total{cause="spend_cap"}[5m]) > 0
          or (paceline_refusals_total{cause="spend_cap"}
            unless paceline_refusals_total{cause="spend_cap"} offset 5m)
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.organization }} has reached its spend cap; waiting does not help"

      - alert: PacelineOutsideTraffic
        expr: avg_over_time(paceline_outside_ratio[10m]) > 0.25
        for: 10m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.pool }}: clients that bypass the gateway take over 25% of {{ $labels.budget }}"

      - alert: PacelineNewDeadLetters
        expr: paceline_dead_letters > min_over_time(paceline_dead_letters[15m])
        labels: { severity: warning }
        annotations:
          summary: Calls ran out of attempts or time; run paceline dead-letters list

      - alert: PacelineJournalFailing
        expr: paceline_journal_healthy == 0 or increase(paceline_journal_unwritten_total[5m]) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The journal is losing rows; run paceline status

      - alert: PacelineFleetDegraded
        # A failover of Redis is over well within this.
        expr: paceline_fleet_degraded == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Redis does not answer, so this node keeps to its share of the quota

      - alert: PacelineTenantBudgetNearlySpent
        # Every node of a fleet reports the whole fleet's figure.
        expr: max by (tenant, period) (paceline_tenant_spent_usd / paceline_tenant_budget_usd) >= 0.8 < 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.tenant }} has spent over 80% of its budget for the {{ $labels.period }}"

      - alert: PacelineTenantBudgetSpent
        expr: max by (tenant, period) (paceline_tenant_spent_usd / paceline_tenant_budget_usd) >= 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.tenant }} has spent its budget for the {{ $labels.period }}, so its calls are refused"
