"""ops/kubernetes, as far as it can be tried without a cluster."""

import json
import re
import shlex
from urllib.parse import urlsplit

import jwt
import kubernetes_validate
import pytest

from tests.deployment.composed import SERVICES
from tests.deployment.containers import OUR_IMAGE, local_ports, program
from tests.deployment.pods import (
    API_TOKEN,
    MANIFESTS,
    PROBES,
    Pod,
    build,
    by_name,
    files_of,
    make_secrets,
    port_of,
    templates,
)
from tests.deployment.servers import HOST, stop
from tests.deployment.shared_nats import certificate
from tests.support.issuer import running_issuer
from tests.support.processes import ROOT, cli
from tests.support.waiting import wait_for

pytestmark = pytest.mark.environment

MANUAL = (ROOT / "docs" / "production.md").read_text()
BROKER = ("nats", "redis", "controller", "worker", "archiver", "dashboard")


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def objects(private):
    return build(MANIFESTS, MANIFESTS / "example") + make_secrets(private)


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    assert all(each["operator"] == "In" for each in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


def selected(objects, selector):
    pods = templates(objects).items()
    return [name for name, pod in pods if selects(selector, pod["metadata"]["labels"])]


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_fits_the_schemas_of_kubernetes(objects, version):
    for each in objects:
        assert kubernetes_validate.validate(each, version, strict=True) == version
    misspelt = json.loads(json.dumps(by_name(objects, "Deployment")["worker"]))
    misspelt["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_pods_are_restricted_and_can_read_their_secrets(objects):
    for name, pod in templates(objects).items():
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        assert spec["securityContext"]["runAsNonRoot"]
        assert spec["securityContext"]["fsGroup"] == spec["securityContext"]["runAsGroup"]
        assert spec["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        assert spec["automountServiceAccountToken"] == (name == "controller")
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}
        assert all(v["secret"]["defaultMode"] == 0o440 for v in spec["volumes"] if "secret" in v)
        assert not any("subPath" in mount for mount in container["volumeMounts"])


def test_each_pod_has_only_its_own_secrets(objects, private):
    state = json.loads((private / "keys" / "state.json").read_text())
    secrets = {name: value for name, value in state.items() if name.endswith(("_key", "password"))}
    secrets["token"] = (private / "secrets" / "dashboard" / "token").read_text()
    secrets |= {path.name: path.read_text() for path in private.glob("tls/*.key")}
    stored = by_name(objects, "Secret")

    def known_to(pod):
        names = [each["secret"]["secretName"] for each in pod["volumes"] if "secret" in each]
        text = "".join(text for name in names for text in files_of(stored[name]).values())
        return {name for name, value in secrets.items() if value in text}

    assert {name: known_to(pod["spec"]) for name, pod in templates(objects).items()} == {
        "nats": {"nats.key"},
        "redis": {"redis.key", "redis_password"},
        "controller": {"join.key", "nats_operator_key", "nats_signing_key"},
        "worker": {"redis_password", "signing_key"},
        "archiver": set(),
        "dashboard": {"dashboard.key", "token"},
        "coder": set(),
        "planner": set(),
    }
    assert not any(path.stat().st_mode & 0o077 for path in private.iterdir())
    assert all(each in objects for each in make_secrets(private)), "a second run keeps them"


def test_each_address_leads_to_a_pod_whose_certificate_names_it(objects):
    stored = by_name(objects, "Secret")
    text = json.dumps([objects, [files_of(each) for each in stored.values()]])
    found = {urlsplit(url)[1].split("@")[-1] for url in re.findall(r"\w+://[^\\\"]+", text)}
    addresses = [each.split(":") for each in sorted(found) if not each.startswith(HOST)]
    assert len(addresses) == len(by_name(objects, "Service"))
    for host, port in addresses:
        name, namespace, _ = host.split(".")
        service = by_name(objects, "Service")[name]
        (served,) = service["spec"]["ports"]
        assert (service["metadata"]["namespace"], served["port"]) == (namespace, int(port))
        (pod,) = selected(objects, {"matchLabels": service["spec"]["selector"]})
        spec = templates(objects)[pod]["spec"]
        assert port_of(spec["containers"][0], served["targetPort"]) == int(port)
        (tls,) = (each["secret"] for each in spec["volumes"] if each["name"] == "tls")
        presented = files_of(stored[tls["secretName"]])["tls.crt"]
        said = cli("x509", "-noout", "-checkhost", host, program="openssl", input=presented)
        assert "does match" in said.stdout


def test_network_policies_admit_just_the_links_that_are_used(objects):
    pods, workloads = templates(objects), by_name(objects, "Deployment", "StatefulSet", "Job")
    homes = {name: each["metadata"]["namespace"] for name, each in workloads.items()}
    policies = [each["spec"] for each in by_name(objects, "NetworkPolicy").values()]

    def is_peer(peer, name):
        if "namespaceSelector" in peer:
            home = by_name(objects, "Namespace")[homes[name]]
            return selects(peer["namespaceSelector"], home["metadata"]["labels"])
        return name in BROKER and name in selected(objects, peer["podSelector"])

    def lets(name, direction, side, other, port):
        own = [
            p for p in policies if name in BROKER and name in selected(objects, p["podSelector"])
        ]
        return not any(direction.title() in each["policyTypes"] for each in own) or any(
            port in [each["port"] for each in rule["ports"]]
            and (side not in rule or any(is_peer(peer, other) for peer in rule[side]))
            for policy in own
            for rule in policy.get(direction, ())
        )

    callers = {
        server: {
            name
            for name in pods
            if lets(name, "egress", "to", server, port["containerPort"])
            and lets(server, "ingress", "from", name, port["containerPort"])
        }
        for server, pod in pods.items()
        for port in pod["spec"]["containers"][0].get("ports", ())
    }
    assert callers == {
        "nats": {"controller", "worker", "archiver", "dashboard", "coder", "planner"},
        "redis": {"worker"},
        "controller": {"coder", "planner"},
        "worker": set(),
        "dashboard": set(),
    }


def test_a_restart_replaces_a_pod_that_is_not_ready(objects):
    sets = by_name(objects, "StatefulSet").values()
    assert {each["spec"]["podManagementPolicy"] for each in sets} == {"Parallel"}


def test_what_is_scaled_has_a_disruption_budget_and_no_fixed_size(objects):
    scalers = by_name(objects, "HorizontalPodAutoscaler")
    assert scalers.keys() == {"worker", "controller"}
    for name, scaler in scalers.items():
        assert scaler["spec"]["scaleTargetRef"]["name"] == name
        assert "replicas" not in by_name(objects, "Deployment")[name]["spec"]
        budget = by_name(objects, "PodDisruptionBudget")[name]["spec"]
        assert selected(objects, budget["selector"]) == [name]
        assert budget["maxUnavailable"] < scaler["spec"]["minReplicas"]


def test_the_images_and_the_settings_of_nats_are_those_of_compose(objects):
    for name, pod in templates(objects).items():
        image = SERVICES[name]["image"] if name in BROKER else OUR_IMAGE
        assert pod["spec"]["containers"][0]["image"] == image
    composed = (ROOT / "ops" / "compose" / "nats.conf").read_text()
    assert (MANIFESTS / "nats.conf").read_text().startswith(composed)


def trust_the_cluster(private, controller, issuer, authority):
    """The manual's command, with a mock in the API server's place."""
    (command,) = re.findall(r"capneg trust add (?:.*\\\n)*.*", MANUAL)
    command = controller.rooted(command.replace("\\\n", ""))
    for said, meant in {
        "https://kubernetes.default.svc/openid/v1/jwks": issuer.jwks_url,
        "$issuer": issuer.url,
        "cluster-ca.crt": authority,
        "~/capneg": private,
    }.items():
        assert said in command
        command = command.replace(said, str(meant))
    for agent in ("coder", "planner"):
        cli(*shlex.split(command.replace("$agent", agent))[1:])


def test_the_pods_lead_to_a_joined_agents_grant(site):
    program("wget")
    ports, private, authority = local_ports(site), site.folder / "private", certificate(site.folder)
    issuer = site.enter_context(running_issuer("RS256", tls=(authority, site.folder / "tls.key")))
    issuer.bearer = API_TOKEN
    objects = build(MANIFESTS, MANIFESTS / "example") + make_secrets(private, ports)
    pods = {name: Pod(site, name, ports, objects, issuer) for name in templates(objects)}

    # Kubernetes keeps no order, and restarts what fails.
    for name in reversed(BROKER):
        assert not any(map(pods[name].passes, PROBES))
        pods[name].start()
    for name in BROKER:
        pods[name].wait_until_ready()

    trust_the_cluster(private, pods["controller"], issuer, authority)
    coder, planner = pods["coder"], pods["planner"]
    coder.start()
    planner.start()
    planner.wait_until(lambda: planner.process.poll() == 0)
    operator = "--dir", private / "keys", "--json"
    (grant,) = json.loads(cli("grants", *operator).stdout)
    assert grant["subject"] == "system:serviceaccount:team-a:planner"
    assert grant["provider"] == "coder"

    # A running worker takes a new key from its Secret.
    key = json.loads(cli("rotate", "broker", "--after", "0", *operator).stdout)["kid"]
    objects = build(MANIFESTS) + make_secrets(private, ports)
    for name in BROKER:
        pods[name].project(objects)
    wait_for(lambda: key == signer_of_a_new_grant(planner))
    for name in ("controller", "dashboard"):
        stop(pods[name].process)
        pods[name].start()
        pods[name].wait_until_ready()

    for lost, affected in (("redis", "worker"), ("controller", "dashboard")):
        stop(pods[lost].process)
        assert not pods[lost].passes("liveness")
        assert not pods[affected].passes("readiness")
        assert pods[affected].passes("liveness")
    stop(pods["nats"].process)
    wait_for(lambda: not pods["archiver"].passes("readiness"))
    for name in ("archiver", "dashboard"):
        assert pods[name].passes("liveness")
    for name in ("worker", "archiver", "dashboard", "controller"):
        pods[name].process.terminate()
        assert pods[name].process.wait(pods[name].spec["terminationGracePeriodSeconds"]) == 0


def signer_of_a_new_grant(planner):
    token = cli(*planner.words(planner.command), "--token", env=planner.variables).stdout
    return jwt.get_unverified_header(token.strip())["kid"]
