"""The hardware and the versions that a run's figures belong to."""

import contextlib
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Final

from msgspec import Struct

from capneg_ops.stack.servers import find_programs
from capneg_schemas.errors import Unavailable

_LIBRARIES: Final = ("capneg", "nats-py", "redis", "hiredis", "uvloop", "pynacl", "msgspec")
_PEERS: Final = ("agent-capability-negotiation", "biscuit-python", "fastmcp", "tenuo")


class Machine(Struct, frozen=True):
    processor: str
    cores: int
    memory_gib: float
    system: str
    versions: dict[str, str]
    """Of what is installed."""


def this_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    system = f"{platform.system()} {platform.release()}"
    return Machine(_processor(), cores, round(memory, 1), system, _versions())


def _processor() -> str:
    names = []
    with contextlib.suppress(OSError):
        names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return str(names[0]) if names else platform.machine()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    with contextlib.suppress(Unavailable):
        for program in find_programs():
            said = subprocess.run([program, "--version"], capture_output=True, check=False).stdout
            if found := re.search(rb"\d+(\.\d+)+", said):
                versions[Path(program).name] = found[0].decode()
    for name in (*_LIBRARIES, *_PEERS):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
