apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    # Prometheus's scrape_interval, which $__rate_interval is worked out from.
    jsonData: {timeInterval: 5s}
