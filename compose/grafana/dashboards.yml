apiVersion: 1
providers:
  - {name: brokerlab, type: file, options: {path: /etc/grafana/dashboards}}
