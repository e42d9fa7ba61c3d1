"""Where a local stack listens, and which links to NATS need TLS."""

import errno
import ipaddress
import random
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Final
from urllib.parse import quote, urlsplit

from capneg._readers import read_text
from capneg_schemas.errors import InvalidInput, Unavailable

LOOPBACK: Final = "127.0.0.1"

LOOPBACK_FOR: Final = {"0.0.0.0": LOOPBACK, "::": "::1"}
"""Where to connect to a server that listens on every address."""

# Below the range of outgoing connections, none of which can then take a port during a restart.
_PORTS: Final = range(20000, 32000)


@dataclass(frozen=True)
class Exposure:
    """How NATS and the join route are reached. Redis and the workers stay on loopback."""

    listen: str = LOOPBACK
    public_host: str | None = None
    certificate: Path | None = None
    key: Path | None = None
    ca: Path | None = None
    nats_is_patched: bool = False

    def __post_init__(self) -> None:
        try:
            ipaddress.ip_address(self.listen)
        except ValueError:
            raise InvalidInput(f"{self.listen!r} is not an IP address", field="--listen") from None
        if self.certificate and self.key:
            _check_pair(self.certificate, self.key)
        elif self.certificate or self.key or self.ca:
            raise InvalidInput("TLS needs both --tls-cert and --tls-key")
        elif self.is_open:
            problem = "opens NATS to other machines, so it needs --tls-cert and --tls-key"
            raise InvalidInput(problem, field="--listen")

    @property
    def is_open(self) -> bool:
        """Whether other machines can connect."""
        return not ipaddress.ip_address(self.listen).is_loopback

    @property
    def tls(self) -> tuple[Path, Path] | None:
        return (self.certificate, self.key) if self.certificate and self.key else None

    def url(self, port: int, plain: str = "nats", secure: str = "tls") -> str:
        everywhere = ipaddress.ip_address(self.listen).is_unspecified
        host = self.public_host or (socket.gethostname() if everywhere else self.listen)
        return f"{secure if self.certificate else plain}://{host_port(host, port)}"

    def authority(self) -> str | None:
        return read_authority(self.ca) if self.ca else None


def check_link_is_protected(urls: str, flag: str, *, ca: str | None) -> None:
    """Refuse a NATS on another machine if the link to it could go without TLS.

    A client that has an authority insists on TLS, whatever the URL's scheme.
    """
    from capneg._urls import is_this_machine

    for url in () if ca else urls.split(","):
        try:
            host = urlsplit(url).hostname or ""
        except ValueError:
            raise InvalidInput("is not a NATS URL such as tls://host:4222", field=flag) from None
        if url.startswith("nats://") and not is_this_machine(host):
            problem = (
                f"the link to {host} leaves this machine, and without TLS whoever is on the path "
                "can read and alter it: use tls://; or if the network is private or otherwise "
                "protected, give --private-network"
            )
            raise InvalidInput(problem, field=flag, code="usage")


def read_authority(path: Path) -> str:
    text, source = read_text(path)
    # It is copied into every agent's credentials.
    if "PRIVATE KEY" in text:
        raise InvalidInput("holds a private key; give the certificate alone", source=source)
    try:
        ssl.create_default_context().load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError, TypeError):
        raise InvalidInput("is not a certificate in PEM form", source=source) from None
    return text


def _check_pair(certificate: Path, key: Path) -> None:
    for path in (certificate, key):
        read_text(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        problem = f"is not a PEM certificate whose unencrypted key is in {key}"
        raise InvalidInput(problem, source=str(certificate)) from None


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_free(host: str, port: int) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise InvalidInput(f"cannot listen on {host}: {error.strerror}") from None
            return False
    return True


def reserve(port: int) -> bool:
    """Keep `free_ports`, in every process, from choosing this port until this process ends.

    A TCP port looks free before its server has started, and while it restarts. The UDP port of the
    same number serves as its lock, which does not hinder the server.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as lock:
        try:
            lock.bind((LOOPBACK, port))
        except OSError:
            return False
        lock.detach()
    return True


def free_ports(count: int) -> list[int]:
    """They are reserved."""
    found: list[int] = []
    for port in random.SystemRandom().sample(_PORTS, 256 + count):
        if len(found) < count and is_free(LOOPBACK, port) and reserve(port):
            found.append(port)
    if len(found) < count:
        raise Unavailable(f"found no {count} free ports from {_PORTS.start} to {_PORTS.stop}")
    return found


def with_token(url: str, token: str) -> str:
    return f"{url}/?token={quote(token, safe='')}"
