global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: embedserve # the alerts and the dashboard go by this name
    static_configs:
      - targets: ["embedserve:9464"] # the gateway reports for every shard
