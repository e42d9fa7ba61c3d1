# Each rule fires when it should, and the last case shows that none fires on a healthy broker.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one worker stops, then the other
    interval: 30s
    input_series:
      - series: up{job="capneg-workers", instance="a"}
        values: 0x40
      - series: up{job="capneg-workers", instance="b"}
        values: 1x19 0x20
    alert_rule_test:
      - {alertname: CapnegWorkerDown, eval_time: 4m, exp_alerts: []}
      - alertname: CapnegWorkerDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: capneg-workers, instance: a}
            exp_annotations:
              summary: "The worker a does not answer. Read its log."
      - {alertname: CapnegNoWorkers, eval_time: 9m, exp_alerts: []}
      - alertname: CapnegNoWorkers
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No worker answers. Nothing is granted, and guards deny every call."

  - name: no worker is discovered
    interval: 30s
    input_series:
      - series: capneg_audit_fill_ratio{job="capneg-workers"}
        values: 0x4
    alert_rule_test:
      - alertname: CapnegNoWorkers
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No worker answers. Nothing is granted, and guards deny every call."

  - name: Redis stays down, and JetStream fails once
    interval: 30s
    input_series:
      - series: capneg_unavailable_replies_total{job="capneg-workers", reason="redis_unavailable"}
        values: 0+5x40
      - series: capneg_unavailable_replies_total{job="capneg-workers", reason="store_unavailable"}
        values: 0 0 9x38
      - series: capneg_unavailable_replies_total{job="capneg-workers", reason="provider_absent"}
        values: 0+5x40
    alert_rule_test:
      - {alertname: CapnegBrokerFailing, eval_time: 2m, exp_alerts: []}
      - alertname: CapnegBrokerFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, reason: redis_unavailable}
            exp_annotations:
              summary: "Workers keep failing with redis_unavailable. Ask their /readyz."

  - name: one worker's clock falls behind
    interval: 30s
    input_series:
      - series: capneg_clock_skew_seconds{job="capneg-workers", instance="a"}
        values: 0 0 -40x10
      - series: capneg_clock_skew_seconds{job="capneg-workers", instance="b"}
        values: 0.2x12
    alert_rule_test:
      - {alertname: CapnegWorkerClock, eval_time: 1m, exp_alerts: []}
      - alertname: CapnegWorkerClock
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: capneg-workers, instance: a}
            exp_annotations:
              summary: "The clocks of a and NATS differ by 40s, so it may answer worker_clock."

  - name: a requester stays over its limit
    interval: 30s
    input_series:
      - series: capneg_rate_limited_total{job="capneg-workers", limit="requester"}
        values: 0+10x40
    alert_rule_test:
      - {alertname: CapnegRateLimited, eval_time: 9m, exp_alerts: []}
      - alertname: CapnegRateLimited
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, limit: requester}
            exp_annotations:
              summary: "A requester keeps meeting its rate limit."

  - name: the queue stays full
    interval: 30s
    input_series:
      - series: capneg_shed_total{job="capneg-workers", lane="negotiation", reason="queue_full"}
        values: 0+10x40
    alert_rule_test:
      - {alertname: CapnegShedding, eval_time: 4m, exp_alerts: []}
      - alertname: CapnegShedding
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, lane: negotiation}
            exp_annotations:
              summary: "Workers keep shedding negotiation messages. Add workers, or lower a rate limit."

  - name: a breaker stays open, between its trials
    interval: 30s
    input_series:
      - series: capneg_breaker_state{job="capneg-workers", server="redis"}
        values: 0 0 2 1 2 1 2 1 2
    alert_rule_test:
      - {alertname: CapnegBreakerOpen, eval_time: 1m, exp_alerts: []}
      - alertname: CapnegBreakerOpen
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, server: redis}
            exp_annotations:
              summary: "1 of the workers cannot reach redis, and grant nothing."

  - name: the audit fills
    interval: 30s
    input_series:
      - series: capneg_audit_fill_ratio{job="capneg-workers"}
        values: 0.7x9 0.85x30
    alert_rule_test:
      - {alertname: CapnegAuditFilling, eval_time: 9m, exp_alerts: []}
      - alertname: CapnegAuditFilling
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The audit is 85% full. Once it is full, nothing is granted."

  - name: little of the disk is free
    interval: 30s
    input_series:
      - series: capneg_disk_free_bytes{job="capneg-workers"}
        values: 16x9 14x30
      - series: capneg_disk_size_bytes{job="capneg-workers"}
        values: 100x40
    alert_rule_test:
      - {alertname: CapnegDiskLow, eval_time: 9m, exp_alerts: []}
      - alertname: CapnegDiskLow
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Only 14% of the store's disk is free. Once it is full, nothing is granted."

  - name: the disk loses a five-hundredth of its room every five minutes
    interval: 5m
    input_series:
      - series: capneg_disk_free_bytes{job="capneg-workers"}
        values: 1000-2x30
    alert_rule_test:
      - {alertname: CapnegDiskFilling, eval_time: 30m, exp_alerts: []}
      - alertname: CapnegDiskFilling
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "At this rate, the store's disk is full within three days."

  - name: the disk nears its reserve
    interval: 30s
    input_series:
      - series: capneg_disk_free_bytes{job="capneg-workers"}
        values: 1073741824x9 419430400x30
      - series: capneg_disk_reserve_bytes{job="capneg-workers"}
        values: 268435456x40
    alert_rule_test:
      - {alertname: CapnegDiskFull, eval_time: 4m, exp_alerts: []}
      - alertname: CapnegDiskFull
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The store's disk has 400MiB free. Granting stops, or has stopped."

  - name: the archiver stops
    interval: 30s
    input_series:
      - series: capneg_archiver_age_seconds{job="capneg-workers"}
        values: 3x9 33+30x30
    alert_rule_test:
      - {alertname: CapnegArchiverStopped, eval_time: 9m, exp_alerts: []}
      - alertname: CapnegArchiverStopped
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "No archiver reports, so the audit fills and nobody watches the disk."

  - name: the archiver fails
    interval: 30s
    input_series:
      - series: capneg_archiver_failing{job="capneg-workers"}
        values: 0x9 1x30
    alert_rule_test:
      - {alertname: CapnegArchiverFailing, eval_time: 9m, exp_alerts: []}
      - alertname: CapnegArchiverFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The archiver fails, so the audit fills. The workers' logs have its error."

  - name: an agent keeps advertising past its quota
    interval: 30s
    input_series:
      - series: capneg_over_quota_total{job="capneg-workers", purpose="offers"}
        values: 0+5x40
      - series: capneg_over_quota_total{job="capneg-workers", purpose="cache"}
        values: 0+5x40
    alert_rule_test:
      - {alertname: CapnegOverQuota, eval_time: 9m, exp_alerts: []}
      - alertname: CapnegOverQuota
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, purpose: offers}
            exp_annotations:
              summary: "An agent keeps meeting its storage quota for offers. The workers' logs name it."

  - name: an agent's clock is wrong
    interval: 30s
    input_series:
      - series: capneg_bad_messages_total{job="capneg-workers", reason="clock_skew"}
        values: 0+10x40
      - series: capneg_bad_messages_total{job="capneg-workers", reason="malformed"}
        values: 0+1x40
    alert_rule_test:
      - {alertname: CapnegBadMessages, eval_time: 9m, exp_alerts: []}
      - alertname: CapnegBadMessages
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, reason: clock_skew}
            exp_annotations:
              summary: "Messages keep being refused as clock_skew. Check agents' keys and clocks."

  - name: a quarter of negotiations fail
    interval: 30s
    input_series:
      - series: capneg_negotiations_total{job="capneg-workers", outcome="agreed"}
        values: 0+10x40
      - series: capneg_negotiations_total{job="capneg-workers", outcome="partial"}
        values: 0+5x40
      - series: capneg_negotiations_total{job="capneg-workers", outcome="rejected"}
        values: 0+5x40
    alert_rule_test:
      - {alertname: CapnegLowSuccessRate, eval_time: 9m, exp_alerts: []}
      - alertname: CapnegLowSuccessRate
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Only 75% of negotiations end in a grant. See the refusal reasons."

  - name: a trickle of refusals and denials is too little to judge by
    interval: 30s
    input_series:
      - series: capneg_negotiations_total{job="capneg-workers", outcome="agreed"}
        values: 0x40
      - series: capneg_negotiations_total{job="capneg-workers", outcome="rejected"}
        values: 0+0.5x40
      - series: capneg_guard_calls_total{job="capneg-workers", result="denied"}
        values: 0+0.5x40
    alert_rule_test:
      - {alertname: CapnegLowSuccessRate, eval_time: 20m, exp_alerts: []}
      - {alertname: CapnegManyDenials, eval_time: 20m, exp_alerts: []}

  - name: the exchange is slow, and the workers are not
    interval: 30s
    input_series:
      - series: capneg_time_to_agreement_seconds_bucket{job="capneg-workers", le="5"}
        values: 0x40
      - series: capneg_time_to_agreement_seconds_bucket{job="capneg-workers", le="10"}
        values: 0+10x40
      - series: capneg_time_to_agreement_seconds_bucket{job="capneg-workers", le="+Inf"}
        values: 0+10x40
      - series: capneg_agreement_phase_seconds_bucket{job="capneg-workers", phase="exchange", le="5"}
        values: 0x40
      - series: capneg_agreement_phase_seconds_bucket{job="capneg-workers", phase="exchange", le="10"}
        values: 0+10x40
      - series: capneg_agreement_phase_seconds_bucket{job="capneg-workers", phase="exchange", le="+Inf"}
        values: 0+10x40
      - series: capneg_agreement_phase_seconds_bucket{job="capneg-workers", phase="decision", le="0.005"}
        values: 0x40
      - series: capneg_agreement_phase_seconds_bucket{job="capneg-workers", phase="decision", le="0.01"}
        values: 0+10x40
      - series: capneg_agreement_phase_seconds_bucket{job="capneg-workers", phase="decision", le="+Inf"}
        values: 0+10x40
    alert_rule_test:
      - {alertname: CapnegSlowAgreement, eval_time: 9m, exp_alerts: []}
      - alertname: CapnegSlowAgreement
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The slowest 1% of agreements take over 9.95s. Compare exchange with decision."
      - {alertname: CapnegSlowDecisions, eval_time: 15m, exp_alerts: []}

  - name: the workers are slow
    interval: 30s
    input_series:
      - series: capneg_agreement_phase_seconds_bucket{job="capneg-workers", phase="decision", le="0.5"}
        values: 0x40
      - series: capneg_agreement_phase_seconds_bucket{job="capneg-workers", phase="decision", le="1"}
        values: 0+10x40
      - series: capneg_agreement_phase_seconds_bucket{job="capneg-workers", phase="decision", le="+Inf"}
        values: 0+10x40
    alert_rule_test:
      - alertname: CapnegSlowDecisions
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Workers take over 995ms on the slowest 1% of grants. Check their CPU, Redis and JetStream."

  - name: guards confirm revocations late
    interval: 30s
    input_series:
      - series: capneg_revocation_lag_seconds_bucket{job="capneg-workers", stage="confirmed", le="10"}
        values: 0x40
      - series: capneg_revocation_lag_seconds_bucket{job="capneg-workers", stage="confirmed", le="30"}
        values: 0+10x40
      - series: capneg_revocation_lag_seconds_bucket{job="capneg-workers", stage="confirmed", le="+Inf"}
        values: 0+10x40
      - series: capneg_revocation_lag_seconds_bucket{job="capneg-workers", stage="pushed", le="0.005"}
        values: 0x40
      - series: capneg_revocation_lag_seconds_bucket{job="capneg-workers", stage="pushed", le="0.01"}
        values: 0+10x40
      - series: capneg_revocation_lag_seconds_bucket{job="capneg-workers", stage="pushed", le="+Inf"}
        values: 0+10x40
    alert_rule_test:
      - alertname: CapnegRevocationLag
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, stage: confirmed}
            exp_annotations:
              summary: "Revocations take up to 29.8s to be confirmed."

  - name: a guard was cut off for a while
    interval: 30s
    input_series:
      - series: capneg_guard_denials_total{job="capneg-workers", mode="enforced", reason="unconfirmed"}
        values: 0x3 40x36
      - series: capneg_guard_calls_total{job="capneg-workers", result="lost"}
        values: 0x3 7x36
    alert_rule_test:
      - alertname: CapnegGuardsUnconfirmed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A guard denied calls because it could not reach the broker."
      - alertname: CapnegCallsLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Records of calls were dropped, so the audit has a gap. Run `capneg audit calls`."
      - {alertname: CapnegGuardsUnconfirmed, eval_time: 10m, exp_alerts: []}
      - {alertname: CapnegCallsLost, eval_time: 10m, exp_alerts: []}

  - name: guards deny half of the calls
    interval: 30s
    input_series:
      - series: capneg_guard_calls_total{job="capneg-workers", result="allowed"}
        values: 0+10x40
      - series: capneg_guard_calls_total{job="capneg-workers", result="denied"}
        values: 0+10x40
    alert_rule_test:
      - alertname: CapnegManyDenials
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Guards deny 50% of calls. Run `capneg audit calls`."

  - name: a healthy broker, with a gateway that only observes
    interval: 30s
    input_series:
      - series: up{job="capneg-workers", instance="a"}
        values: 1x40
      - series: capneg_audit_fill_ratio{job="capneg-workers"}
        values: 0.5x40
      - series: capneg_disk_free_bytes{job="capneg-workers"}
        values: 50000000000-1000x40
      - series: capneg_disk_size_bytes{job="capneg-workers"}
        values: 100000000000x40
      - series: capneg_disk_reserve_bytes{job="capneg-workers"}
        values: 268435456x40
      - series: capneg_archiver_age_seconds{job="capneg-workers"}
        values: 4x40
      - series: capneg_archiver_failing{job="capneg-workers"}
        values: 0x40
      - series: capneg_negotiations_total{job="capneg-workers", outcome="agreed"}
        values: 0+95x40
      - series: capneg_negotiations_total{job="capneg-workers", outcome="rejected"}
        values: 0+5x40
      - series: capneg_unavailable_replies_total{job="capneg-workers", reason="changed"}
        values: 0+1x40
      - series: capneg_guard_calls_total{job="capneg-workers", result="allowed"}
        values: 0+20x40
      - series: capneg_guard_calls_total{job="capneg-workers", result="denied"}
        values: 0+2x40
      - series: capneg_guard_calls_total{job="capneg-workers", result="observed"}
        values: 0+50x40
      - series: capneg_guard_calls_total{job="capneg-workers", result="lost"}
        values: 0x40
      - series: capneg_guard_denials_total{job="capneg-workers", mode="enforced", reason="not_granted"}
        values: 0+2x40
      - series: capneg_time_to_agreement_seconds_bucket{job="capneg-workers", le="0.005"}
        values: 0x40
      - series: capneg_time_to_agreement_seconds_bucket{job="capneg-workers", le="0.01"}
        values: 0+10x40
      - series: capneg_time_to_agreement_seconds_bucket{job="capneg-workers", le="+Inf"}
        values: 0+10x40
      - series: capneg_revocation_lag_seconds_bucket{job="capneg-workers", stage="confirmed", le="2.5"}
        values: 0x40
      - series: capneg_revocation_lag_seconds_bucket{job="capneg-workers", stage="confirmed", le="5"}
        values: 0+10x40
      - series: capneg_revocation_lag_seconds_bucket{job="capneg-workers", stage="confirmed", le="+Inf"}
        values: 0+10x40
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}
