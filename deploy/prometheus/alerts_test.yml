# promtool test rules alerts_test.yml
# Each case has a series that must fire beside one that nearly does.
rule_files: [alerts.yml]

tests:
  - name: a gateway that stays away, and one that only restarts
    interval: 1m
    input_series:
      - { series: 'up{job="embedserve", instance="gone"}', values: 1 0 0 0 }
      - { series: 'up{job="embedserve", instance="back"}', values: 1 1 1 0 }
    alert_rule_test:
      - alertname: EmbedserveDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: embedserve, instance: gone }
            exp_annotations: &down { summary: The gateway cannot be scraped. Read its log. }

  - name: no target at all
    interval: 1m
    alert_rule_test:
      - alertname: EmbedserveDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: embedserve }
            exp_annotations: *down

  - name: a shard that stays down, and one that comes and goes
    interval: 1m
    input_series:
      - { series: 'embedserve_shard_up{shard="0"}', values: 1 0 1 0 0 0 }
      - { series: 'embedserve_shard_up{shard="1"}', values: 1 0 1 0 1 0 }
    alert_rule_test:
      - alertname: EmbedserveShardDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, shard: "0" }
            exp_annotations: { summary: "Shard 0 does not answer. `embedserve status` says why." }
      - alertname: EmbedserveShardFlapping
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "1" }
            exp_annotations: { summary: Shard 1 keeps going down. Check its node's memory. }

  - name: a disk that stays full, and one that was cleared
    interval: 1m
    input_series:
      - { series: 'embedserve_storage_failed{shard="0"}', values: 0 1 1 }
      - { series: 'embedserve_storage_failed{shard="1"}', values: 1 1 0 }
    alert_rule_test:
      - alertname: EmbedserveStorageFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, shard: "0" }
            exp_annotations:
              summary: Shard 0 cannot write its log or a snapshot. Check the disk.

  - name: the server's failures, and callers' mistakes
    interval: 1m
    input_series:
      - { series: 'embedserve_requests_total{shard="0", status="OK"}', values: 0+95x15 }
      - { series: 'embedserve_requests_total{shard="0", status="UNAVAILABLE"}', values: 0+5x15 }
      - { series: 'embedserve_requests_total{shard="1", status="NOT_FOUND"}', values: 0+500x15 }
      - { series: 'embedserve_requests_total{shard="1", status="INTERNAL"}', values: 0+1x15 }
    alert_rule_test:
      - alertname: EmbedserveRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, shard: "0" }
            exp_annotations: { summary: 5% of requests fail at shard 0. }

  - name: a saturated shard, and a busy one
    interval: 1m
    input_series:
      - { series: 'embedserve_busy_seconds_total{shard="0"}', values: 0+55x15 }
      - { series: 'embedserve_busy_seconds_total{shard="1"}', values: 0+30x15 }
    alert_rule_test:
      - alertname: EmbedserveSaturated
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: Shard 0 has little time to spare. Send larger calls, use its stream port, or add shards.

  - name: slow lookups, and slow pushes
    interval: 1m
    input_series:
      - series: embedserve_request_duration_seconds_bucket{shard="0", method="Lookup", le="0.25"}
        values: 0+95x15
      - series: embedserve_request_duration_seconds_bucket{shard="0", method="Lookup", le="0.5"}
        values: 0+100x15
      - series: embedserve_request_duration_seconds_bucket{shard="0", method="Lookup", le="+Inf"}
        values: 0+100x15
      - series: embedserve_request_duration_seconds_bucket{shard="1", method="Push", le="0.5"}
        values: 0x15
      - series: embedserve_request_duration_seconds_bucket{shard="1", method="Push", le="+Inf"}
        values: 0+100x15
    alert_rule_test:
      - alertname: EmbedserveLookupsSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations: { summary: Over 1% of lookups take more than 250 ms at shard 0. }

  - name: steady refusals, and one burst
    interval: 1m
    input_series:
      - { series: 'embedserve_limit_refusals_total{limit="max_streams"}', values: 0+1x15 }
      - { series: 'embedserve_limit_refusals_total{limit="max_tables"}', values: 0x12 900x2 }
    alert_rule_test:
      - alertname: EmbedserveLimitReached
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, limit: max_streams }
            exp_annotations:
              summary: Requests keep being refused at max_streams. Raise it, lighten the load, or add shards.

  - name: tables and a model's earlier version that fill a shard together
    interval: 1m
    input_series:
      - { series: 'embedserve_table_size_bytes{shard="0", table="items"}', values: 45x5 }
      - { series: 'embedserve_table_size_bytes{shard="0", table="users"}', values: 30x5 }
      - { series: 'embedserve_hidden_tables_size_bytes{shard="0"}', values: 15x5 }
      - { series: 'embedserve_table_size_bytes{shard="1", table="items"}', values: 80x5 }
      - { series: 'embedserve_memory_limit_bytes{shard="0"}', values: 100x5 }
      - { series: 'embedserve_memory_limit_bytes{shard="1"}', values: 100x5 }
    alert_rule_test:
      - alertname: EmbedserveMemoryNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: Shard 0 will soon refuse new rows. Delete rows, or add shards.

  - name: a group that stands still until its shard lets go, one that moves, and none
    interval: 1m
    input_series:
      - { series: 'embedserve_waiting_bytes{shard="0"}', values: 0 4096x9 0x4 }
      - { series: 'embedserve_waiting_bytes{shard="1"}', values: 4096+64x15 }
      - { series: 'embedserve_waiting_bytes{shard="2"}', values: 0x15 }
    alert_rule_test:
      - alertname: EmbedserveGroupStalled
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations: { summary: A writer group is waiting for a member at shard 0. }

  - name: a new overflow, and an old one
    interval: 1m
    input_series:
      - { series: 'embedserve_rows_overflowed_total{table="items"}', values: 0 0 1 }
      - { series: 'embedserve_rows_overflowed_total{table="users"}', values: 7 7 7 }
    alert_rule_test:
      - alertname: EmbedserveRowsOverflowing
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, table: items }
            exp_annotations:
              summary: Rows of items have become infinite or NaN. Check the training job.

  - name: a follower that falls behind, one that has never caught up, and one that recovers
    interval: 1m
    input_series:
      - { series: 'embedserve_follower_lag_seconds{instance="behind"}', values: 1+60x7 }
      - { series: 'embedserve_follower_lag_seconds{instance="new"}', values: Inf Inf Inf Inf Inf Inf Inf Inf }
      - { series: 'embedserve_follower_lag_seconds{instance="back"}', values: 1+60x5 1 1 }
    alert_rule_test:
      - alertname: EmbedserveFollowerLagging
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: behind }
            exp_annotations: &lagging
              summary: This follower is over a minute behind. Check its primary, and the network between them.
          - exp_labels: { severity: warning, instance: new }
            exp_annotations: *lagging

  - name: a table whose misses jump, and one that always has many
    interval: 1m
    input_series:
      - { series: 'embedserve_rows_read_total{table="jumps"}', values: 0+100x80 }
      - { series: 'embedserve_rows_missed_total{table="jumps"}', values: 0+1x60 100+40x19 }
      - { series: 'embedserve_rows_read_total{table="sparse"}', values: 0+100x80 }
      - { series: 'embedserve_rows_missed_total{table="sparse"}', values: 0+60x80 }
    alert_rule_test:
      - alertname: EmbedserveMissesRising
        eval_time: 80m
        exp_alerts:
          - exp_labels: { severity: warning, table: jumps }
            exp_annotations:
              summary: Far more reads of jumps than usual find no row. Check its last publish, and the readers' keys.

  - name: a table whose trainer has stopped, and three that are well
    interval: 1m
    input_series:
      - { series: 'embedserve_table_last_write_timestamp_seconds{table="stopped"}', values: 0+60x20 1200+0x40 }
      - { series: 'embedserve_table_last_write_timestamp_seconds{table="trained"}', values: 0+60x60 }
      - { series: 'embedserve_table_last_write_timestamp_seconds{table="imported"}', values: 0 60+0x60 }
      - { series: 'embedserve_table_last_write_timestamp_seconds{table="unread"}', values: 0+60x20 1200+0x40 }
      - { series: 'embedserve_rows_read_total{table="stopped"}', values: 0+9x60 }
      - { series: 'embedserve_rows_read_total{table="trained"}', values: 0+9x60 }
      - { series: 'embedserve_rows_read_total{table="imported"}', values: 0+9x60 }
      - { series: 'embedserve_rows_read_total{table="unread"}', values: 0+0x60 }
    alert_rule_test:
      - alertname: EmbedserveTableStale
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: warning, table: stopped }
            exp_annotations:
              summary: stopped is still read, but its writes stopped over half an hour ago. Check its trainer.

  - name: one shard that does most of the work, and two that are equally busy
    interval: 1m
    input_series:
      - { series: 'embedserve_busy_seconds_total{instance="skewed", shard="0"}', values: 0+36x20 }
      - { series: 'embedserve_busy_seconds_total{instance="skewed", shard="1"}', values: 0+6x20 }
      - { series: 'embedserve_busy_seconds_total{instance="even", shard="0"}', values: 0+36x20 }
      - { series: 'embedserve_busy_seconds_total{instance="even", shard="1"}', values: 0+33x20 }
      - { series: 'embedserve_busy_seconds_total{instance="even", shard="gateway"}', values: 0+0x20 }
    alert_rule_test:
      - alertname: EmbedserveShardHot
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: skewed, shard: "0" }
            exp_annotations:
              summary: Shard 0 is much busier than the others. `embedserve table hot` shows which keys it carries.
