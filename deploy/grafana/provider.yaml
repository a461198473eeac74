apiVersion: 1
providers:
  - name: embedserve
    type: file
    options: { path: /etc/grafana/dashboards }
