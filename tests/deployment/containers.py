"""Run a container's command as a local process.

Each gets a folder that stands for its file system, with its own mounts alone. Paths are moved into
that folder, and addresses to free loopback ports.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.deployment.servers import HOST, KNOWS_SYNC_INTERVAL, NATS, REDIS
from tests.support.processes import CAPNEG, ROOT, background, environment

IMAGE = (ROOT / "ops" / "Dockerfile").read_text()
OUR_IMAGE = "capneg:local"

_PROGRAMS = {"nats-server": NATS, "redis-server": REDIS, "python": sys.executable}
_PORTS = ("4222", "8222", "6379", "9464", "9465", "8080", "8081", "8443", "4318")


def program(name):
    installed = f"{ROOT}/.venv/compose/bin:{ROOT}/.venv/kustomize/bin"
    found = shutil.which(name, path=f"{installed}:{os.environ['PATH']}")
    if not found and os.environ.get("CI") != "true":
        pytest.skip(f"needs {name}")
    assert found, f"CI needs {name}"
    return found


def local_ports(site):
    return dict(zip(_PORTS, site.ports(len(_PORTS)), strict=True))


def on_loopback(text, ports):
    text = re.sub(r"(?<=//)(nats|redis|collector)(?=:)|0\.0\.0\.0", HOST, text)
    text = re.sub(r"\$?\w+\.capneg\.svc", "localhost", text)
    return re.sub(rf"\b({'|'.join(_PORTS)})\b", lambda port: str(ports[port[0]]), text)


class Container:
    """`command` follows the image's entry point."""

    def __init__(self, site, name, ports, image, command, variables):
        self.site, self.ports, self.command = site, ports, command
        self.root = site.folder / f"{name}-{ports['9464']}"
        self.root.mkdir()
        self.log = self.root / "log"
        self.is_ours = image == OUR_IMAGE
        self.variables = {key: self.moved(value) for key, value in variables.items()}
        copied = re.findall(r"^COPY --chown=\S+ (\S+) (\S+)$", IMAGE, re.MULTILINE)
        for source, target in copied * self.is_ours:
            self.write(target, (ROOT / source).read_text())

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def write(self, inside, text):
        (path := self.path(inside)).parent.mkdir(parents=True, exist_ok=True)
        if not KNOWS_SYNC_INTERVAL:
            text = text.replace("sync_interval: always", "")
        path.write_text(self.moved(text) if path.name == "nats.conf" else text)
        return path

    def mount(self, inside, volume):
        (folder := self.site.folder / "volumes" / volume).mkdir(parents=True, exist_ok=True)
        (path := self.path(inside)).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(folder)

    def rooted(self, text):
        return re.sub(r"(?<![\w./])(?=/(secrets|etc|var|usr)\b)", str(self.root), text)

    def moved(self, text):
        return self.rooted(on_loopback(text, self.ports))

    def words(self, command):
        words = shlex.split(command) if isinstance(command, str) else command
        return [_PROGRAMS.get(word, self.moved(word)) for word in words]

    def start(self):
        words = [CAPNEG] * self.is_ours + self.words(self.command)
        running = background(words, self.log, self.variables, cwd=self.root)
        self.process = self.site.enter_context(running)

    def succeeds(self, command):
        words, variables = self.words(command), environment({"no_proxy": HOST})
        return not subprocess.run(words, capture_output=True, env=variables, check=False).returncode
