"""Run the services of docker-compose.yml as local processes.

Each gets a folder that stands for its container, with links to its own mounts alone. Paths are
moved into that folder, and addresses to free loopback ports.
"""

import re
import shlex
import subprocess
import sys

import yaml

from capneg_ops.stack.network import is_free
from tests.deployment.servers import HOST, KNOWS_SYNC_INTERVAL, NATS, REDIS
from tests.support.processes import CAPNEG, ROOT, background, cli, environment
from tests.support.waiting import wait_for

_WITH_DEFAULTS = re.sub(r"\$\{\w+:-([^}]*)}", r"\1", (ROOT / "docker-compose.yml").read_text())
SERVICES = yaml.safe_load(_WITH_DEFAULTS.replace("$$", "$"))["services"]
IMAGE = (ROOT / "ops" / "Dockerfile").read_text()

_PROGRAMS = {"nats-server": NATS, "redis-server": REDIS, "python": sys.executable}
_PORTS = ("4222", "8222", "6379", "9464", "8080", "4318")


def mounts(service):
    """Each source, by its path in the container."""
    for mount in SERVICES[service]["volumes"]:
        pair = mount.split(":") if isinstance(mount, str) else (mount["source"], mount["target"])
        yield pair[1], pair[0]


class Container:
    def __init__(self, site, service, ports):
        self.site, self.ports, self.settings = site, ports, SERVICES[service]
        self.root = site.folder / f"{service}-{ports['9464']}"
        self.is_ours = self.settings["image"] == SERVICES["setup"]["image"]
        copied = re.findall(r"^COPY --chown=\S+ (\S+) (\S+)$", IMAGE, re.MULTILINE)
        in_image = [(target, f"./{source}") for source, target in copied] * self.is_ours
        for target, source in [*mounts(service), *in_image]:
            (path := self.path(target)).parent.mkdir(parents=True, exist_ok=True)
            if source.startswith("./"):
                text = (ROOT / source).read_text()
                if not KNOWS_SYNC_INTERVAL:
                    text = text.replace("sync_interval: always", "")
                path.write_text(self.moved(text) if source.endswith(".conf") else text)
            else:
                (volume := site.folder / "volumes" / source).mkdir(parents=True, exist_ok=True)
                path.symlink_to(volume)

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def moved(self, text):
        text = re.sub(r"(?<=//)(nats|redis|collector)(?=:)|0\.0\.0\.0", HOST, text)
        text = re.sub(rf"\b({'|'.join(_PORTS)})\b", lambda port: str(self.ports[port[0]]), text)
        return re.sub(r"(?<![\w./])(?=/(secrets|etc|var|usr)\b)", str(self.root), text)

    @property
    def variables(self):
        return {k: self.moved(v) for k, v in self.settings.get("environment", {}).items()}

    def words(self, command):
        words = shlex.split(command) if isinstance(command, str) else command
        return [_PROGRAMS.get(word, self.moved(word)) for word in words]

    def run(self, *arguments, **options):
        return cli(
            *self.words(arguments or self.settings["command"]), env=self.variables, **options
        )

    def start(self):
        words, log = [CAPNEG] * self.is_ours + self.words(self.settings["command"]), self.log
        self.process = self.site.enter_context(background(words, log, self.variables))

    @property
    def log(self):
        return self.root / "log"

    def is_healthy(self):
        form, *check = self.settings["healthcheck"]["test"]
        words = ["sh", "-c", self.moved(check[0])] if form == "CMD-SHELL" else self.words(check)
        variables = environment({"no_proxy": HOST})
        return not subprocess.run(words, capture_output=True, env=variables, check=False).returncode

    def wait_until_healthy(self, port):
        wait_for(lambda: self.process.poll() is not None or not is_free(HOST, self.ports[port]))
        wait_for(lambda: self.process.poll() is not None or self.is_healthy())
        assert self.process.poll() is None, self.log.read_text()


def local_ports(site):
    return dict(zip(_PORTS, site.ports(len(_PORTS)), strict=True))
