apiVersion: 1

providers:
  - name: elastic-comm
    type: file
    options:
      path: /etc/grafana/dashboards
