"""Find the NATS and Redis programs, and write their configuration."""

import json
import os
import shutil
import sys
from typing import Final

from capneg_ops.stack.folder import Folder
from capneg_ops.stack.network import LOOPBACK, Exposure, host_port
from capneg_schemas.errors import Unavailable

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


def nats_config(folder: Folder, exposure: Exposure, port: int) -> str:
    """Its paths are relative to the folder, which is the server's working directory."""
    lines = [
        f'listen: "{host_port(exposure.listen, port)}"',
        "max_payload: 4MB",
        'ping_interval: "5s"',
        # Room for every stream at its cap. Nothing is taken from the disk before it is used.
        f'jetstream {{ store_dir: "{folder.data.name}", max_file: 16GB, max_mem: 64MB }}',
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
