global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Docker's DNS answers a service's name with the address of each of its containers.
  - job_name: capneg-workers
    dns_sd_configs:
      - {names: [worker], type: A, port: 9464, refresh_interval: 5s}

  - job_name: collector
    static_configs:
      - targets: ["collector:8888"]
