"""A NATS cluster with TLS, whose operator and accounts are not capneg's."""

import subprocess

from capneg_ops.admin.nats_auth import _jwt, new_seed, public_key
from tests.deployment.servers import HOST

_LIMITS = dict.fromkeys(("subs", "data", "payload", "conn", "imports", "exports"), -1)
_JETSTREAM = dict.fromkeys(("disk_storage", "mem_storage", "streams", "consumer"), -1)


def certificate(folder):
    """It is its own authority. The key is beside it, as `tls.key`."""
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    naming = f"-subj /CN=test -addext subjectAltName=IP:{HOST} -keyout tls.key -out tls.crt"
    subprocess.run(f"{making} {naming}".split(), cwd=folder, check=True, capture_output=True)
    return folder / "tls.crt"


def write_accounts(path, account, signing_key, neighbour):
    """What `nsc` would make: capneg's account with its signing key, and another beside it."""
    operator, system = new_seed("operator"), new_seed("account")
    claims = {
        system: {"limits": _LIMITS},
        neighbour: {"limits": _LIMITS | _JETSTREAM},
        account: {"limits": _LIMITS | _JETSTREAM, "signing_keys": [signing_key]},
    }
    tokens = {
        seed: _jwt(operator, public_key(seed), "account", {"type": "account"} | each)
        for seed, each in claims.items()
    }
    lines = [
        f'operator: "{_jwt(operator, public_key(operator), "theirs", {"type": "operator"})}"',
        f"system_account: {public_key(system)}",
        "resolver: MEMORY",
        "resolver_preload: {",
        *(f'{public_key(seed)}: "{token}"' for seed, token in tokens.items()),
        "}",
    ]
    path.write_text("\n".join(lines))


def tls_setting(folder):
    return f'tls {{ cert_file: "{folder}/tls.crt", key_file: "{folder}/tls.key" }}'
