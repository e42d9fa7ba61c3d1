"""Run the pods of ops/kubernetes as local processes, doing for them what a kubelet would."""

import base64
import itertools
import os
import subprocess

import httpx
import yaml

from tests.deployment.containers import Container, on_loopback, program
from tests.deployment.servers import HOST
from tests.support.processes import CAPNEG, ROOT, cli
from tests.support.waiting import wait_for

MANIFESTS = ROOT / "ops" / "kubernetes"
PROBES = ("startup", "liveness", "readiness")
API_TOKEN = "the-api-server-asks-for-this"

_serial = itertools.count()


def build(*folders):
    """What `kubectl apply -k` would send."""
    commands = ([program("kustomize"), "build", folder] for folder in folders)
    return [each for c in commands for each in yaml.safe_load_all(subprocess.check_output(c))]


def make_secrets(folder, ports=None):
    """With `ports`, they have local addresses."""
    program("openssl")
    script = (MANIFESTS / "secrets.sh").read_text()
    variables = {"PATH": f"{CAPNEG.parent}:{os.environ['PATH']}"}
    script = on_loopback(script, ports) if ports else script
    cli("-c", script, "secrets.sh", folder, program="sh", env=variables)
    return build(folder)


def by_name(objects, *kinds):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] in kinds}


def templates(objects):
    workloads = by_name(objects, "Deployment", "StatefulSet", "Job")
    return {name: each["spec"]["template"] for name, each in workloads.items()}


def files_of(stored):
    is_encoded = stored["kind"] == "Secret"
    return {k: base64.b64decode(v).decode() if is_encoded else v for k, v in stored["data"].items()}


def port_of(container, name):
    return next(port["containerPort"] for port in container["ports"] if port["name"] == name)


class Pod(Container):
    """`issuer` stands for the cluster, which signs service accounts' tokens."""

    def __init__(self, site, name, ports, objects, issuer):
        self.spec, self.issuer = templates(objects)[name]["spec"], issuer
        workload = by_name(objects, "Deployment", "StatefulSet", "Job")[name]
        self.namespace = workload["metadata"]["namespace"]
        (container,) = self.spec["containers"]
        self.container = container
        command = container.get("command", []) + container.get("args", [])
        variables = {each["name"]: each["value"] for each in container.get("env", ())}
        super().__init__(site, name, ports, container["image"], command, variables)
        claims = [
            each["metadata"]["name"] for each in workload["spec"].get("volumeClaimTemplates", ())
        ]
        self._mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
        for claim in claims:
            self.mount(self._mounts.pop(claim), f"{claim}-{name}")
        if self.spec["automountServiceAccountToken"]:
            self.write("/var/run/secrets/kubernetes.io/serviceaccount/token", API_TOKEN)
        self.project(objects)

    def project(self, objects):
        """Write each volume's files to a new folder, and then swap the link `..data` over to it."""
        volumes = {each["name"]: each for each in self.spec["volumes"]}
        for name, inside in self._mounts.items():
            volume, folder, version = volumes[name], self.path(inside), f"..{next(_serial)}"
            (settings,) = (value for key, value in volume.items() if key != "name")
            for source in settings.get("sources", [volume]):
                for file, text in self._files(source, objects).items():
                    path = self.write(f"{inside}/{version}/{file}", text)
                    path.chmod(settings.get("defaultMode", 0o644))
                    if not (folder / file).is_symlink():
                        (folder / file).symlink_to(f"..data/{file}")
            (folder / "..new").symlink_to(version)
            (folder / "..new").replace(folder / "..data")

    def _files(self, source, objects):
        if token := source.get("serviceAccountToken"):
            subject = f"system:serviceaccount:{self.namespace}:{self.spec['serviceAccountName']}"
            claims = {"sub": subject, "aud": [token["audience"]]}
            return {token["path"]: self.issuer.token(token["expirationSeconds"], **claims)}
        if "secret" in source:
            files = files_of(by_name(objects, "Secret")[source["secret"]["secretName"]])
            # Credentials and NATS's accounts have paths in them.
            return {name: self.rooted(text) for name, text in files.items()}
        return files_of(by_name(objects, "ConfigMap")[source["configMap"]["name"]])

    def passes(self, kind):
        probe = self.container[f"{kind}Probe"]
        if "exec" in probe:
            return self.succeeds(probe["exec"]["command"])
        get = probe["httpGet"]
        port = self.ports[str(port_of(self.container, get["port"]))]
        url = f"{get.get('scheme', 'HTTP').lower()}://{HOST}:{port}{get['path']}"
        try:
            # A kubelet checks no certificate.
            reply = httpx.get(url, verify=False, trust_env=False, timeout=probe["timeoutSeconds"])
        except httpx.TransportError:
            return False
        return 200 <= reply.status_code < 400

    def wait_until(self, condition):
        """Meanwhile it is started again whenever it fails."""

        def holds():
            if self.process.poll():
                self.start()
            return condition()

        try:
            wait_for(holds)
        except AssertionError:
            raise AssertionError(self.log.read_text()[-2000:]) from None

    def wait_until_ready(self):
        self.wait_until(lambda: all(map(self.passes, PROBES)))
