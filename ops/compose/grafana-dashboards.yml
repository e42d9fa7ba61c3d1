apiVersion: 1
providers:
  - name: capneg
    type: file
    options: {path: /etc/grafana/dashboards}
