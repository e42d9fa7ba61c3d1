# From the top folder: docker build -f ops/Dockerfile -t capneg:local .
FROM python:3.11.18-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/capneg \
    && /opt/capneg/bin/pip install --no-cache-dir --constraint ops/constraints.txt .

FROM python:3.11.18-slim-bookworm
# A new volume takes its owner and mode from the folder that it is mounted on.
RUN groupadd --gid 10001 capneg \
    && useradd --uid 10001 --gid 10001 --no-create-home --shell /usr/sbin/nologin capneg \
    && install -d -o capneg -g capneg -m 0700 /secrets/keys /var/lib/nats /var/lib/capneg/archive \
    && install -d -o capneg -g capneg -m 0750 \
        /secrets/nats /secrets/redis /secrets/worker /secrets/archiver /secrets/controller \
        /secrets/dashboard /secrets/grafana
COPY --from=build /opt/capneg /opt/capneg
COPY --chown=10001:10001 ops/compose/probe.py /usr/local/lib/probe.py
ENV PATH=/opt/capneg/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
ENTRYPOINT ["capneg"]
