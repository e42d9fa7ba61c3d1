"""docker-compose.yml, as far as it can be tried without a Docker engine."""

import json
import os
import re
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import yaml

import capneg
from capneg_ops.stack.servers import is_safe_nats
from tests.deployment.composed import SERVICES, Service, mounts
from tests.deployment.containers import IMAGE, local_ports, program
from tests.deployment.servers import HOST, stop
from tests.support.issuer import SUBJECT, running_issuer
from tests.support.manual import example
from tests.support.processes import ROOT
from tests.support.stack import read_metrics

STARTER = ROOT / "ops" / "capneg_ops" / "starter"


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
    services = {name: Service(site, name, ports) for name in SERVICES.keys() - {"grafana"}}
    setup, redis, worker, operator = map(services.get, ("setup", "redis", "worker", "operator"))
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
        "controller": {"nats_operator_key", "nats_signing_key"},
        "archiver": set(),
        "dashboard": {"token"},
        "collector": set(),
        "prometheus": set(),
        "grafana": {"grafana"},
    }

    exported = collect(site, ports["4318"])
    for stage in (
        {"nats": "4222", "redis": "6379"},
        {"controller": "8081"},
        {"archiver": "9465", "worker": "9464", "dashboard": "8080"},
    ):
        for name in stage:
            assert not services[name].is_healthy()
            services[name].start()
        for name, port in stage.items():
            services[name].wait_until_healthy(port)

    issuer = site.enter_context(running_issuer())
    trusted = "--issuer", issuer.url, "--audience", "capneg", "--subject", SUBJECT
    operator.run("trust", "add", "cluster", *trusted, "--agent", "planner")
    _, enrol, show_token = example("docs/production.md", "docker compose up").splitlines()
    operator.run(*enrol.removeprefix("docker compose run --rm operator ").split())
    service, _, path = show_token.removeprefix("docker compose exec ").split()
    assert services[service].path(path).read_text() == secrets["token"]
    token = issuer.write_token(site.folder / "token")
    async with (
        capneg.connect(operator.path("/secrets/keys/agents/coder.creds")) as coder,
        capneg.connect(join=f"http://{HOST}:{ports['8081']}", token_file=token) as planner,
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
    assert len(set(re.findall(r"^FROM (\S+)", IMAGE, re.MULTILINE))) == 1
    for name, service in SERVICES.items():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        for target, source in mounts(name):
            assert not source.startswith("./") or (ROOT / source).exists(), source
            # Else the volume would be root's, and closed to the image's user.
            assert service["image"] != ours or source.startswith("./") or target in IMAGE.split()
    assert not SERVICES["worker"].keys() & {"ports", "container_name"}, "it could not be scaled"


def test_the_manual_names_every_setting():
    settings = set(re.findall(r"\$\{(\w+)", (ROOT / "docker-compose.yml").read_text()))
    manual = (ROOT / "docs" / "production.md").read_text()
    assert settings
    assert [each for each in settings if f"`{each}`" not in manual] == []


def test_prometheus_accepts_its_configuration(site):
    container = Service(site, "prometheus", local_ports(site))
    check = [program("promtool"), "check", "config", "etc/prometheus/prometheus.yml"]
    result = subprocess.run(check, cwd=container.root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 rule files found" in result.stdout


def test_the_pinned_nats_has_the_security_fixes():
    assert is_safe_nats(SERVICES["nats"]["image"].removeprefix("nats:").removesuffix("-alpine"))
