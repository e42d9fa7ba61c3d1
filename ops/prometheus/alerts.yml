# The workers must be scraped as the job `capneg-workers`, at least every 30 s.
# After a change, run: promtool test rules alerts.test.yml
groups:
  - name: capneg-workers
    rules:
      - alert: CapnegNoWorkers
        expr: absent(up{job="capneg-workers"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker answers. Nothing is granted, and guards deny every call.

      - alert: CapnegWorkerDown
        expr: up{job="capneg-workers"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The worker {{ $labels.instance }} does not answer. Read its log."

      - alert: CapnegBrokerFailing
        expr: |
          sum by (reason) (rate(capneg_unavailable_replies_total{
            job="capneg-workers",
            reason!~"provider_absent|handshake_timeout|changed|rate_limited|overloaded"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Workers keep failing with {{ $labels.reason }}. Ask their /readyz."

      - alert: CapnegWorkerClock
        expr: abs(capneg_clock_skew_seconds{job="capneg-workers"}) > 5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            The clocks of {{ $labels.instance }} and NATS differ by {{ $value | humanizeDuration }}, so it may answer worker_clock.

      - alert: CapnegAuditFilling
        expr: max(capneg_audit_fill_ratio{job="capneg-workers"}) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The audit is {{ $value | humanizePercentage }} full. Once it is full, nothing is granted.

      - alert: CapnegBadMessages
        expr: sum by (reason) (increase(capneg_bad_messages_total{job="capneg-workers"}[5m])) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Messages keep being refused as {{ $labels.reason }}. Check agents' keys and clocks."

  - name: capneg-disk
    rules:
      - alert: CapnegDiskLow
        expr: |
          min(capneg_disk_free_bytes{job="capneg-workers"}
            / capneg_disk_size_bytes{job="capneg-workers"}) < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Only {{ $value | humanizePercentage }} of the store's disk is free. Once it is full, nothing is granted.

      - alert: CapnegDiskFilling
        expr: |
          predict_linear(min(capneg_disk_free_bytes{job="capneg-workers"})[6h:1m], 3 * 86400) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: At this rate, the store's disk is full within three days.

      - alert: CapnegDiskFull
        expr: |
          min(capneg_disk_free_bytes{job="capneg-workers"}
            <= 2 * capneg_disk_reserve_bytes{job="capneg-workers"})
        labels: {severity: critical}
        annotations:
          summary: "The store's disk has {{ $value | humanize1024 }}B free. Granting stops, or has stopped."

      - alert: CapnegArchiverStopped
        expr: min(capneg_archiver_age_seconds{job="capneg-workers"}) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No archiver reports, so the audit fills and nobody watches the disk.

      - alert: CapnegArchiverFailing
        expr: max(capneg_archiver_failing{job="capneg-workers"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The archiver fails, so the audit fills. The workers' logs have its error.

  - name: capneg-negotiations
    rules:
      - alert: CapnegLowSuccessRate
        expr: |
          sum(rate(capneg_negotiations_total{job="capneg-workers", outcome=~"agreed|partial"}[5m]))
            / sum(rate(capneg_negotiations_total{job="capneg-workers"}[5m])) < 0.9
          and sum(increase(capneg_negotiations_total{job="capneg-workers"}[5m])) >= 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Only {{ $value | humanizePercentage }} of negotiations end in a grant. See the refusal reasons.

      - alert: CapnegSlowAgreement
        expr: |
          histogram_quantile(0.99, sum by (le) (
            rate(capneg_time_to_agreement_seconds_bucket{job="capneg-workers"}[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The slowest 1% of agreements take over {{ $value | humanizeDuration }}. Compare exchange with decision.

      - alert: CapnegSlowDecisions
        expr: |
          histogram_quantile(0.99, sum by (le) (
            rate(capneg_agreement_phase_seconds_bucket{job="capneg-workers", phase="decision"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Workers take over {{ $value | humanizeDuration }} on the slowest 1% of grants. Check their CPU, Redis and JetStream.

  - name: capneg-guards
    rules:
      - alert: CapnegRevocationLag
        expr: |
          histogram_quantile(0.99, sum by (le, stage) (
            rate(capneg_revocation_lag_seconds_bucket{job="capneg-workers"}[5m]))) > 10
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Revocations take up to {{ $value | humanizeDuration }} to be {{ $labels.stage }}."

      - alert: CapnegGuardsUnconfirmed
        expr: |
          sum(increase(capneg_guard_denials_total{
            job="capneg-workers", mode="enforced", reason="unconfirmed"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A guard denied calls because it could not reach the broker.

      - alert: CapnegManyDenials
        expr: |
          sum(rate(capneg_guard_calls_total{job="capneg-workers", result="denied"}[5m]))
            / sum(rate(capneg_guard_calls_total{job="capneg-workers", result!="lost"}[5m])) > 0.25
          and sum(increase(capneg_guard_calls_total{job="capneg-workers", result="denied"}[5m])) >= 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Guards deny {{ $value | humanizePercentage }} of calls. Run `capneg audit calls`."

      - alert: CapnegCallsLost
        expr: sum(increase(capneg_guard_calls_total{job="capneg-workers", result="lost"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Records of calls were dropped, so the audit has a gap. Run `capneg audit calls`.

  - name: capneg-storms
    rules:
      - alert: CapnegRateLimited
        expr: sum by (limit) (increase(capneg_rate_limited_total{job="capneg-workers"}[5m])) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.limit }} keeps meeting its rate limit."

      - alert: CapnegOverQuota
        expr: |
          sum by (purpose) (
            increase(capneg_over_quota_total{job="capneg-workers", purpose!="cache"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "An agent keeps meeting its storage quota for {{ $labels.purpose }}. The workers' logs name it."

      - alert: CapnegShedding
        expr: sum by (lane) (rate(capneg_shed_total{job="capneg-workers"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Workers keep shedding {{ $labels.lane }} messages. Add workers, or lower a rate limit."

      - alert: CapnegBreakerOpen
        expr: count by (server) (capneg_breaker_state{job="capneg-workers"} > 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} of the workers cannot reach {{ $labels.server }}, and grant nothing."
