"""Find the NATS and Redis programs, and write their configuration."""

import json
import os
import re
import shutil
import subprocess
import sys
from typing import Final

from capneg_ops.admin.folder import Folder
from capneg_ops.stack.network import LOOPBACK, Exposure, host_port
from capneg_schemas.errors import InvalidInput, Unavailable

_FORMULAS: Final = {"nats-server": "nats-server", "redis-server": "redis"}
# Debian puts nats-server in /usr/sbin, which is not on a user's PATH.
_ALSO_SEARCHED: Final = ("/usr/local/sbin", "/usr/sbin", "/opt/homebrew/bin")


def find_programs() -> tuple[str, str]:
    """The paths of nats-server and redis-server."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), *_ALSO_SEARCHED])
    nats, redis = (shutil.which(name, path=path) for name in _FORMULAS)
    if nats and redis:
        return nats, redis
    missing = [name for name, found in zip(_FORMULAS, (nats, redis), strict=True) if not found]
    if sys.platform == "darwin":
        command = f"brew install {' '.join(_FORMULAS[name] for name in missing)}"
    else:
        command = f"sudo apt-get install {' '.join(missing)}"
    raise Unavailable(
        f"cannot find {' or '.join(missing)}; to install, run: {command}", code="server_missing"
    )


def check_nats_is_safe(exposure: Exposure) -> None:
    """Refuse to open an old NATS even with TLS, as crashing it needs no credentials."""
    if not exposure.is_open or exposure.nats_is_patched:
        return
    program, _ = find_programs()
    said = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    version = said.stdout.strip().removeprefix("nats-server: ")
    if not is_safe_nats(version):
        problem = (
            f"would open {program} ({version or 'of unknown version'}) to other machines, and "
            "anyone who reaches it may be able to crash it (secnote-2026-23). Put a safe NATS "
            "first on PATH: 2.12.10 or a later 2.12, or 2.14.2 or later. If yours has the fixes "
            "backported, give --nats-is-patched"
        )
        raise InvalidInput(problem, field="--listen")


def is_safe_nats(version: str) -> bool:
    """These releases fix secnote-2026-23, and have the earlier fix for CVE-2025-30215."""
    found = re.match(r"v?(\d+)\.(\d+)\.(\d+)(-?)", version)
    if not found:
        return False
    # A pre-release comes before its release.
    release = int(found[1]), int(found[2]), int(found[3]) - bool(found[4])
    return release >= (2, 14, 2) or (release[:2] == (2, 12) and release >= (2, 12, 10))


def nats_config(folder: Folder, exposure: Exposure, port: int) -> str:
    """Its paths are relative to the folder, which is the server's working directory."""
    lines = [
        f'listen: "{host_port(exposure.listen, port)}"',
        "max_payload: 4MB",
        'ping_interval: "5s"',
        # A served function may block its loop for a model call, and its answer needs the socket.
        "ping_max: 5",
        # NATS counts each stream's cap against this, but takes from the disk only what it uses.
        f'jetstream {{ store_dir: "{folder.data.name}", max_file: 1024TB, max_mem: 64MB }}',
        f'include "{folder.nats_accounts.name}"',
    ]
    if exposure.certificate and exposure.key:
        certificate, key = (
            json.dumps(str(path.absolute()), ensure_ascii=False)
            for path in (exposure.certificate, exposure.key)
        )
        lines.append(f"tls {{ cert_file: {certificate}, key_file: {key} }}")
    return "\n".join([*lines, ""])


def redis_config(port: int, password: str) -> str:
    """Nothing is saved, and anything may be evicted: all of it can be rebuilt."""
    lines = [f"bind {LOOPBACK}", f"port {port}", f"requirepass {password}", 'save ""']
    return "\n".join([*lines, "maxmemory 512mb", "maxmemory-policy allkeys-lru", ""])
