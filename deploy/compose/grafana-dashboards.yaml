apiVersion: 1
providers:
  - {name: decisiond, folder: decisiond, type: file, options: {path: /etc/grafana/dashboards}}
