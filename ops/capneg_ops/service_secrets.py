"""A folder for each service, with only the secrets that it needs, to be mounted as its volume."""

import hmac
import secrets
from pathlib import Path

from msgspec.structs import replace

from capneg._files import write_json, write_private
from capneg._readers.credentials import read_credentials
from capneg_ops.stack.folder import Folder, State
from capneg_schemas.credentials import OperatorCredentials, WorkerCredentials
from capneg_schemas.errors import InvalidInput


def check_owner(root: Path, state: State, folder: Folder) -> None:
    """Lost keys must not be replaced unnoticed: the store and the agents belong to them."""
    path = root / "worker" / "worker.creds"
    if path.exists() and read_credentials(path, WorkerCredentials).issuer != state.issuer:
        problem = f"was made from other keys; restore them to {folder.path}, or delete this file"
        raise InvalidInput(problem, source=str(path))


def with_password(redis_url: str, password: str) -> str:
    scheme, _, rest = redis_url.partition("://")
    if scheme not in ("redis", "rediss") or "@" in rest or "password=" in rest:
        problem = "must be one server's, with no password, because --secrets makes that"
        raise InvalidInput(problem, field="--redis-url")
    return f"{scheme}://:{password}@{rest}"


def hand_out(root: Path, state: State, folder: Folder) -> None:
    def place(service: str, name: str) -> Path:
        (root / service).mkdir(mode=0o750, parents=True, exist_ok=True)
        return root / service / name

    operator = read_credentials(folder.operator_credentials, OperatorCredentials)
    write_private(place("nats", "accounts.conf"), folder.nats_accounts.read_bytes())
    write_private(place("redis", "redis.conf"), f"requirepass {state.redis_password}\n".encode())
    write_private(place("redis", "password"), state.redis_password.encode())
    write_private(place("worker", "worker.creds"), folder.worker_credentials.read_bytes())
    # The dashboard enrols nobody, so it goes without the key that makes NATS users. What stands
    # in for it cannot be guessed, because the audit's seal is derived from this field.
    withheld = hmac.digest(operator.account_key.encode(), b"capneg.v1.withheld", "sha256").hex()
    write_json(place("dashboard", "operator.creds"), replace(operator, account_key=withheld))
    # Grafana runs as a user of its own, and reads its password as a member of our group.
    for path, mode in ((place("dashboard", "token"), 0o600), (place("grafana", "password"), 0o640)):
        if not path.exists():
            write_private(path, f"{secrets.token_hex(24)}\n".encode())
        path.chmod(mode)
