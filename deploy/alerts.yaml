# Prometheus' rules. They take the replicas of one job to have one `job` label, which no other job has.
groups:
  - name: dedup-transforms
    rules:
      - alert: DedupHasNoActiveReplica
        # The second half is for a job whose replicas are all gone.
        expr: >
          sum by (job) (dedup_transforms_role{role="active"}) == 0
          or count by (job) (last_over_time(dedup_transforms_role[1d])) unless count by (job) (dedup_transforms_role)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.job }} has no active replica"}
      - alert: DedupHasNoStandby
        expr: sum by (job) (dedup_transforms_role{role="standby"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} has no standby"}
      - alert: DedupCannotReachKafka
        expr: max by (job) (dedup_transforms_kafka_reachable) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.job }} can't reach Kafka"}
      - alert: DedupDoesNotCommit
        # An idle job commits once a minute.
        expr: min by (job) (dedup_transforms_last_commit_age_seconds) > 180
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.job }} has stopped committing"}
      - alert: DedupIsBehind
        expr: min by (job) (dedup_transforms_kafka_lag_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} is over a minute behind its input"}
      - alert: DedupWatermarkIsStalled
        expr: min by (job) (dedup_transforms_watermark_stalled_seconds) > 900 and sum by (job) (rate(dedup_transforms_unique_total[5m])) > 1
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} forgets no keys, so its memory grows"}
      - alert: DedupHasLateRecords
        expr: sum by (job) (increase(dedup_transforms_late_total[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} has sent records to its late output"}
      - alert: DedupHasInvalidRecords
        expr: sum by (job) (increase(dedup_transforms_invalid_total[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} has sent records to its invalid output"}
