"""Run the services of docker-compose.yml as local processes."""

import re

import yaml

from capneg_ops.stack.network import is_free
from tests.deployment.containers import Container
from tests.deployment.servers import HOST
from tests.support.processes import ROOT, cli
from tests.support.waiting import wait_for

_WITH_DEFAULTS = re.sub(r"\$\{\w+:-([^}]*)}", r"\1", (ROOT / "docker-compose.yml").read_text())
SERVICES = yaml.safe_load(_WITH_DEFAULTS.replace("$$", "$"))["services"]


def mounts(service):
    """Each source, by its path in the container."""
    for mount in SERVICES[service]["volumes"]:
        pair = mount.split(":") if isinstance(mount, str) else (mount["source"], mount["target"])
        yield pair[1], pair[0]


class Service(Container):
    def __init__(self, site, name, ports):
        self.settings = settings = SERVICES[name]
        command, variables = settings.get("command"), settings.get("environment", {})
        super().__init__(site, name, ports, settings["image"], command, variables)
        for target, source in mounts(name):
            if source.startswith("./"):
                self.write(target, (ROOT / source).read_text())
            else:
                self.mount(target, source)

    def run(self, *arguments, **options):
        return cli(*self.words(arguments or self.command), env=self.variables, **options)

    def is_healthy(self):
        form, *check = self.settings["healthcheck"]["test"]
        return self.succeeds(["sh", "-c", *check] if form == "CMD-SHELL" else check)

    def wait_until_healthy(self, port):
        wait_for(lambda: self.process.poll() is not None or not is_free(HOST, self.ports[port]))
        wait_for(lambda: self.process.poll() is not None or self.is_healthy())
        assert self.process.poll() is None, self.log.read_text()
