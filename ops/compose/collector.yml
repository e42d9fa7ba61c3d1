# What arrives goes to the collector's log. To keep it, add your backend's exporter to a pipeline.
# Prometheus scrapes the workers itself, and would count twice any metrics sent on to it.
receivers:
  otlp:
    protocols:
      http: {endpoint: "0.0.0.0:4318"}

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 256}
  batch: {}

exporters:
  debug/spans: {verbosity: normal}
  debug/counts: {verbosity: basic}

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [debug/spans]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [debug/counts]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus: {host: "0.0.0.0", port: 8888}
