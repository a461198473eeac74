groups:
  - name: embedserve
    rules:
      - alert: EmbedserveDown
        expr: up{job="embedserve"} == 0 or absent(up{job="embedserve"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The gateway cannot be scraped. Read its log.

      - alert: EmbedserveShardDown
        expr: embedserve_shard_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Shard {{ $labels.shard }} does not answer. `embedserve status` says why.

      - alert: EmbedserveShardFlapping
        expr: resets(embedserve_shard_up[30m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: Shard {{ $labels.shard }} keeps going down. Check its node's memory.

      - alert: EmbedserveStorageFailing
        expr: embedserve_storage_failed == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Shard {{ $labels.shard }} cannot write its log or a snapshot. Check the disk.

      # Callers' own mistakes, such as INVALID_ARGUMENT, wake nobody.
      - alert: EmbedserveRequestsFailing
        expr: |
          sum by (instance, shard) (rate(embedserve_requests_total{status=~"INTERNAL|UNAVAILABLE|DATA_LOSS|DEADLINE_EXCEEDED"}[5m]))
            / sum by (instance, shard) (rate(embedserve_requests_total[5m])) > 0.01
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail at shard {{ $labels.shard }}."

      # Pushes are left out, since those of a writer group wait for its slowest member.
      - alert: EmbedserveLookupsSlow
        expr: |
          histogram_quantile(0.99, sum by (instance, shard, le) (
            rate(embedserve_request_duration_seconds_bucket{method=~"Lookup|LookupStream"}[5m])
          )) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of lookups take more than 250 ms at shard {{ $labels.shard }}.

      # Requests then queue before they are read, where no duration counts them.
      - alert: EmbedserveSaturated
        expr: rate(embedserve_busy_seconds_total[2m]) > 0.7
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Shard {{ $labels.shard }} has little time to spare. Send larger calls, use its stream port, or add shards.

      - alert: EmbedserveLimitReached
        expr: sum by (instance, limit) (rate(embedserve_limit_refusals_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests keep being refused at {{ $labels.limit }}. Raise it, lighten the load, or add shards.

      - alert: EmbedserveMemoryNearlyFull
        expr: |
          sum by (instance, shard) (embedserve_table_size_bytes or embedserve_hidden_tables_size_bytes)
            / sum by (instance, shard) (embedserve_memory_limit_bytes) > 0.85
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Shard {{ $labels.shard }} will soon refuse new rows. Delete rows, or add shards.

      - alert: EmbedserveGroupStalled
        expr: embedserve_waiting_bytes > 0 and changes(embedserve_waiting_bytes[2m]) == 0
        for: 5m # a shard lets such batches go after 10 minutes
        labels: { severity: warning }
        annotations:
          summary: A writer group is waiting for a member at shard {{ $labels.shard }}.

      - alert: EmbedserveRowsOverflowing
        expr: sum by (instance, table) (increase(embedserve_rows_overflowed_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Rows of {{ $labels.table }} have become infinite or NaN. Check the training job.

      # The lag is infinite until a follower has first caught up, so a long first copy fires this too.
      - alert: EmbedserveFollowerLagging
        expr: embedserve_follower_lag_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: This follower is over a minute behind. Check its primary, and the network between them.

      # What share is usual depends on the table, so it is compared with its own last day.
      - alert: EmbedserveMissesRising
        expr: |
          sum by (instance, table) (rate(embedserve_rows_missed_total[5m]))
            / sum by (instance, table) (rate(embedserve_rows_read_total[5m]))
          - sum by (instance, table) (rate(embedserve_rows_missed_total[1d] offset 30m))
            / sum by (instance, table) (rate(embedserve_rows_read_total[1d] offset 30m)) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Far more reads of {{ $labels.table }} than usual find no row. Check its last publish, and the readers' keys.

      # Only for a table that is being read, and was written a dozen times or more in the last six hours.
      - alert: EmbedserveTableStale
        expr: |
          time() - max by (instance, table) (max_over_time(embedserve_table_last_write_timestamp_seconds[6h])) > 1800
          and max by (instance, table) (changes(embedserve_table_last_write_timestamp_seconds[6h])) >= 12
          and sum by (instance, table) (rate(embedserve_rows_read_total[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.table }} is still read, but its writes stopped over half an hour ago. Check its trainer."

      - alert: EmbedserveShardHot
        expr: |
          sum by (instance, shard) (rate(embedserve_busy_seconds_total{shard!="gateway"}[5m])) > 0.5
          and sum by (instance, shard) (rate(embedserve_busy_seconds_total{shard!="gateway"}[5m]))
            > on (instance) group_left 1.5 * avg by (instance) (rate(embedserve_busy_seconds_total{shard!="gateway"}[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Shard {{ $labels.shard }} is much busier than the others. `embedserve table hot` shows which keys it carries.
