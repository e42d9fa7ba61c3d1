# capneg on one machine: docker compose up --build --wait
# docs/production.md has the settings. The containers run as user 10001, so the files under ops/ and
# your policy must be readable by all. Prometheus and the collector ask for no password.
#
# Grafana's password, for the user `admin`:
#   docker compose exec grafana cat /secrets/grafana/password
#
# Commands that read a file take it on standard input:
#   docker compose run --rm -T operator policy set - < policy.yaml
#
# Run `umask 077` before any command below that writes a file.
#
# Fetch an agent's credentials. For a container on this network, change `bus.url` in them to
# nats://nats:4222.
#   docker compose run --rm -T --entrypoint cat operator /secrets/keys/agents/coder.creds > coder.creds
#
# Back up. Only the volumes keys, nats-data and archive cannot be made again.
#   docker compose run --rm -T --entrypoint tar operator -c -C /secrets/keys . > keys.tar
#   docker compose run --rm -T operator store backup - > store.zip
#   docker compose run --rm -T --no-deps --entrypoint tar archiver -c -C /var/lib/capneg/archive . > archive.tar
#
# Restore, on a machine that has no volumes yet:
#   docker compose build
#   docker compose run --rm -T --no-deps --entrypoint tar operator -x -C /secrets/keys < keys.tar
#   docker compose run --rm -T --no-deps --entrypoint tar archiver -x -C /var/lib/capneg/archive < archive.tar
#   docker compose run --rm -T operator store restore - < store.zip
#   docker compose up --wait
#
# After each step of `rotate broker`, hand out the new files. After a service's rotation, restart
# that service too.
#   docker compose run --rm setup
#   docker compose restart controller dashboard
#
# Upgrade two workers with no pause. Replacing the nats container always pauses negotiation.
#   docker compose build
#   docker compose run --rm --no-deps operator store status
#   old=$(docker compose ps -q worker)
#   docker compose up --wait --no-deps --no-recreate --scale worker=4 worker
#   docker stop $old && docker rm $old
#   docker compose up --wait

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

x-capneg: &capneg
  <<: *service
  image: capneg:local
  pull_policy: never
  init: true

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 30s

x-after-setup: &after-setup
  setup: {condition: service_completed_successfully}

x-after-controller: &after-controller
  controller: {condition: service_healthy}

services:
  # Makes the secrets once, and gives each service its own at every start.
  setup:
    <<: *capneg
    build: {context: ., dockerfile: ops/Dockerfile}
    restart: "no"
    network_mode: none
    command:
      - setup
      - --dir=/secrets/keys
      - --secrets=/secrets
      - --nats-url=nats://nats:4222
      # Only these containers are on Compose's network, and NATS's port is published on loopback.
      - --private-network
      - --redis-url=redis://redis:6379
      - --resolver-dir=/var/lib/nats/accounts
      - --agent-url=nats://127.0.0.1:${CAPNEG_NATS_PORT:-4222}
    volumes:
      - keys:/secrets/keys
      - nats-secrets:/secrets/nats
      - redis-secrets:/secrets/redis
      - worker-secrets:/secrets/worker
      - archiver-secrets:/secrets/archiver
      - controller-secrets:/secrets/controller
      - dashboard-secrets:/secrets/dashboard
      - grafana-secrets:/secrets/grafana
      # Mounted so that the new volume takes its owner from our image, and NATS needs no root.
      - nats-data:/var/lib/nats

  nats:
    <<: *service
    image: nats:2.15.3-alpine
    user: "10001:10001"
    command: >-
      sh /etc/nats/watchdog.sh http://127.0.0.1:8222/healthz
      nats-server --config /etc/nats/nats.conf
    depends_on: *after-setup
    ports: ["127.0.0.1:${CAPNEG_NATS_PORT:-4222}:4222"]
    volumes:
      - ./ops/compose/nats.conf:/etc/nats/nats.conf:ro
      - ./ops/compose/nats-watchdog.sh:/etc/nats/watchdog.sh:ro
      - nats-secrets:/secrets/nats:ro
      - nats-data:/var/lib/nats
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]

  # It has no data volume, and may evict anything: all that it holds can be rebuilt.
  redis:
    <<: *service
    image: redis:8.12.0-alpine
    user: "10001:10001"
    command: >-
      redis-server /secrets/redis/redis.conf --bind 0.0.0.0 --port 6379
      --save "" --maxmemory 512mb --maxmemory-policy allkeys-lru
    depends_on: *after-setup
    volumes: ["redis-secrets:/secrets/redis:ro"]
    healthcheck:
      <<: *often
      test:
        - CMD-SHELL
        - REDISCLI_AUTH=$$(cat /secrets/redis/password) redis-cli -p 6379 ping | grep -qx PONG

  # It makes the streams and stores the first policy, which no other service may.
  controller:
    <<: *capneg
    command:
      - controller
      - --listen=0.0.0.0:8081
      - --public-url=http://127.0.0.1:${CAPNEG_JOIN_PORT:-8081}
      # Its port is published on loopback alone. To publish it further, put TLS in front.
      - --behind-tls
    read_only: true
    environment:
      CAPNEG_CREDS: /secrets/controller/controller.creds
      CAPNEG_POLICY: /etc/capneg/policy
    depends_on:
      nats: {condition: service_healthy}
    ports: ["127.0.0.1:${CAPNEG_JOIN_PORT:-8081}:8081"]
    volumes:
      - controller-secrets:/secrets/controller:ro
      - type: bind
        source: ${CAPNEG_POLICY_FILE:-./ops/capneg_ops/starter/policy.yaml}
        target: /etc/capneg/policy
        read_only: true
    healthcheck:
      <<: *often
      test: [CMD, python, -IS, /usr/local/lib/probe.py, "127.0.0.1:8081", /readyz]

  worker:
    <<: *capneg
    command: [worker]
    read_only: true
    deploy:
      replicas: ${CAPNEG_WORKERS:-2}
    environment:
      CAPNEG_CREDS: /secrets/worker/worker.creds
      CAPNEG_HTTP: 0.0.0.0:9464
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
    depends_on:
      <<: *after-controller
      redis: {condition: service_healthy}
      # It notices a data volume that was put back.
      archiver: {condition: service_started}
    volumes: ["worker-secrets:/secrets/worker:ro"]
    # A worker gives the messages in hand 10 s.
    stop_grace_period: 20s
    healthcheck:
      <<: *often
      test: [CMD, python, -IS, /usr/local/lib/probe.py, "127.0.0.1:9464", /readyz]

  archiver:
    <<: *capneg
    command: [archiver, --watch=/var/lib/nats, --health-port=9465]
    read_only: true
    environment:
      CAPNEG_CREDS: /secrets/archiver/archiver.creds
      # For a bucket, put its URL here, and its credentials beside it.
      CAPNEG_ARCHIVE: /var/lib/capneg/archive
    depends_on: *after-controller
    volumes:
      - archiver-secrets:/secrets/archiver:ro
      - archive:/var/lib/capneg/archive
      # Only to see how full its disk is.
      - nats-data:/var/lib/nats:ro
    healthcheck:
      <<: *often
      test: [CMD, python, -IS, /usr/local/lib/probe.py, "127.0.0.1:9465", /readyz]

  # It acts as the responder `dashboard`. To replace its secrets, run `operator rotate dashboard`,
  # delete its token, run setup again, and restart it and the controller.
  dashboard:
    <<: *capneg
    command:
      - dashboard
      - --listen=0.0.0.0:8080
      - --public-url=http://127.0.0.1:${CAPNEG_DASHBOARD_PORT:-8080}
      # Its port is published on loopback alone. To publish it further, put TLS in front.
      - --behind-tls
      - --token-file=/secrets/dashboard/token
    read_only: true
    environment:
      CAPNEG_CREDS: /secrets/dashboard/operator.creds
    depends_on: *after-controller
    ports: ["127.0.0.1:${CAPNEG_DASHBOARD_PORT:-8080}:8080"]
    volumes: ["dashboard-secrets:/secrets/dashboard:ro"]
    healthcheck:
      <<: *often
      test: [CMD, python, -IS, /usr/local/lib/probe.py, "127.0.0.1:8080", /healthz]

  # For the operator's commands: docker compose run --rm operator agents
  operator:
    <<: *capneg
    profiles: [tools]
    restart: "no"
    # A backup or credentials may pass through its output.
    logging: {driver: none}
    environment:
      CAPNEG_DIR: /secrets/keys
    depends_on:
      nats: {condition: service_healthy}
    volumes: ["keys:/secrets/keys"]

  # Its image has no shell and no HTTP client for a health check, so Prometheus watches it.
  collector:
    <<: *service
    image: otel/opentelemetry-collector:0.166.0
    command: [--config=/etc/otelcol/config.yaml]
    ports: ["127.0.0.1:${CAPNEG_OTLP_PORT:-4318}:4318"]
    volumes: ["./ops/compose/collector.yml:/etc/otelcol/config.yaml:ro"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.16.0
    ports: ["127.0.0.1:${CAPNEG_PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./ops/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./ops/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus-data:/prometheus
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    image: grafana/grafana:13.3.2
    group_add: ["10001"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/capneg.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    depends_on:
      <<: *after-setup
      prometheus: {condition: service_healthy}
    ports: ["127.0.0.1:${CAPNEG_GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./ops/compose/grafana-datasource.yml:/etc/grafana/provisioning/datasources/capneg.yml:ro
      - ./ops/compose/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/capneg.yml:ro
      - ./ops/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana-secrets:/secrets/grafana:ro
      - grafana-data:/var/lib/grafana
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  keys:
  nats-data:
  archive:
  nats-secrets:
  redis-secrets:
  worker-secrets:
  archiver-secrets:
  controller-secrets:
  dashboard-secrets:
  grafana-secrets:
  prometheus-data:
  grafana-data:
