"""docker-compose.yml, as far as it can be tried without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import yaml

import capneg
from capneg_ops.stack.servers import is_safe_nats
from tests.deployment.composed import IMAGE, SERVICES, Container, local_ports, mounts
from tests.deployment.servers import HOST, stop
from tests.support.processes import ROOT
from tests.support.stack import read_metrics
from tests.support.waiting import eventually

STARTER = ROOT / "ops" / "capneg_ops" / "starter"


def program(name):
    found = shutil.which(name, path=f"{ROOT}/.venv/compose/bin:{os.environ['PATH']}")
    if not found and os.environ.get("CI") != "true":
        pytest.skip(f"needs {name}")
    assert found, f"CI needs {name}"
    return found


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def collect(site, port):
    """Stands in for the collector, and returns the paths that are posted to."""
    paths = set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            paths.add(self.path)
            self.send_response(200)
            self.end_headers()

    server = site.enter_context(ThreadingHTTPServer((HOST, port), Handler))
    Thread(target=server.serve_forever, args=(0.05,)).start()
    site.callback(server.shutdown)
    return paths


async def test_the_services_lead_to_a_grant_and_each_has_only_its_own_secrets(site):
    program("wget")
    ports = local_ports(site)
    names = ("setup", "nats", "redis", "worker", "dashboard", "operator")
    setup, nats, redis, worker, dashboard, operator = (Container(site, n, ports) for n in names)
    setup.run()
    written = contents(site.folder / "volumes")
    setup.run()
    assert contents(site.folder / "volumes") == written

    state = json.loads(setup.path("/secrets/keys/state.json").read_text())
    secrets = {name: value for name, value in state.items() if name.endswith(("_key", "password"))}
    secrets["token"] = setup.path("/secrets/dashboard/token").read_text()
    secrets["grafana"] = setup.path("/secrets/grafana/password").read_text()

    def known_to(service):
        volumes = (site.folder / "volumes" / source for _, source in mounts(service))
        data = b"".join(b"".join(contents(volume).values()) for volume in volumes)
        return {name for name, value in secrets.items() if value.encode() in data}

    assert {name: known_to(name) for name in SERVICES.keys() - {"setup", "operator"}} == {
        "nats": set(),
        "redis": {"redis_password"},
        "worker": {"redis_password", "signing_key"},
        "archiver": set(),
        "dashboard": {"token"},
        "collector": set(),
        "prometheus": set(),
        "grafana": {"grafana"},
    }

    exported = collect(site, ports["4318"])
    for stage in ({"4222": nats, "6379": redis}, {"9464": worker, "8080": dashboard}):
        for container in stage.values():
            assert not container.is_healthy()
            container.start()
        for port, container in stage.items():
            container.wait_until_healthy(port)

    archiver = Container(site, "archiver", ports)
    archiver.start()
    await eventually((archiver.path("/var/lib/capneg/archive") / "witness.json").exists)

    operator.run("enroll", "coder", "planner")
    agents = operator.path("/secrets/keys/agents")
    async with (
        capneg.connect(agents / "coder.creds") as coder,
        capneg.connect(agents / "planner.creds") as planner,
    ):
        await coder.advertise(capneg.load(STARTER / "descriptor.yaml"))
        grant = await planner.negotiate("coder", capneg.load(STARTER / "request.yaml"))
    assert grant.decision.outcome == "agreed"

    scraping = yaml.safe_load((ROOT / "ops" / "compose" / "prometheus.yml").read_text())
    (found,) = scraping["scrape_configs"][0]["dns_sd_configs"]
    assert found["names"] == ["worker"]
    metrics = read_metrics(f"http://{HOST}:{ports[str(found['port'])]}/metrics")
    assert metrics["capneg_negotiations_total", "agreed"] == 1

    stop(redis.process)
    assert not worker.is_healthy()
    stop(worker.process)
    assert exported == {"/v1/metrics", "/v1/traces"}


def test_compose_accepts_the_file():
    command = [program("docker-compose"), "--profile", "tools", "config"]
    variables = {"PATH": os.environ["PATH"], "CAPNEG_NATS_PORT": "14222", "CAPNEG_WORKERS": "5"}
    result = subprocess.run(
        command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    services = yaml.safe_load(result.stdout)["services"]
    assert services.keys() == SERVICES.keys()
    assert int(services["worker"]["deploy"]["replicas"]) == 5
    assert "14222" in str(services["nats"]["ports"])
    assert "--agent-url=nats://127.0.0.1:14222" in services["setup"]["command"]


def test_images_are_pinned_ports_are_loopback_and_mounted_files_exist():
    ours = SERVICES["setup"]["image"]
    images = {service["image"] for service in SERVICES.values()} - {ours}
    for image in (*images, *re.findall(r"^FROM (\S+)", IMAGE, re.MULTILINE)):
        assert re.search(r":v?\d+\.\d+\.\d+", image), image
    for name, service in SERVICES.items():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        for target, source in mounts(name):
            assert not source.startswith("./") or (ROOT / source).exists(), source
            # Else the volume would be root's, and closed to the image's user.
            assert service["image"] != ours or source.startswith("./") or target in IMAGE.split()
    assert not SERVICES["worker"].keys() & {"ports", "container_name"}, "it could not be scaled"


def test_prometheus_accepts_its_configuration(site):
    container = Container(site, "prometheus", local_ports(site))
    check = [program("promtool"), "check", "config", "etc/prometheus/prometheus.yml"]
    result = subprocess.run(check, cwd=container.root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 rule files found" in result.stdout


def test_the_pinned_nats_has_the_security_fixes():
    assert is_safe_nats(SERVICES["nats"]["image"].removeprefix("nats:").removesuffix("-alpine"))
