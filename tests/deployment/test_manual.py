"""docs/production.md's servers of your own, with this machine in the place of each."""

import re

import pytest

from tests.deployment.servers import HOST, KNOWS_SYNC_INTERVAL, NATS
from tests.deployment.shared_nats import certificate
from tests.support.manual import example, follow

pytestmark = pytest.mark.environment

PAGE = "docs/production.md"


def test_the_steps_for_servers_of_your_own_lead_to_a_grant(tmp_path):
    authority = certificate(tmp_path)
    settings = example(PAGE, "jetstream {")
    if not KNOWS_SYNC_INTERVAL:
        settings = re.sub(r"sync_interval.*", "", settings)
    controller, archiver, *rest = example(PAGE, "capneg controller").splitlines(keepends=True)
    page = (
        f"Save it as `keys/nats.conf`:\n\n```conf\n{settings}```\n\n"
        "Then:\n\n```sh\n"
        "capneg init\n"
        f"{example(PAGE, 'capneg setup')}"
        f"{NATS} --config keys/nats.conf --addr {HOST} --port 4222 &\n"
        f"redis-server --bind {HOST} --port 6379 --requirepass PASSWORD --save '' &\n"
        # The services may start in any order.
        f"{archiver}ARCHIVER=$!\n{controller}{''.join(rest)}"
        "capneg advertise descriptor.yaml --dir keys &\n"
        "capneg request coder request.yaml --dir keys\n"
        "kill -0 $ARCHIVER\n"
        "```\n"
    )
    for said, meant in {
        "nats.example": HOST,
        "redis.example": HOST,
        "ca.crt": authority,
        "/etc/nats/server.crt": authority,
        "/etc/nats/server.key": tmp_path / "tls.key",
        "/var/lib/nats": tmp_path / "nats",
    }.items():
        assert said in page
        page = page.replace(said, str(meant))
    (tmp_path / "page.md").write_text(page)
    follow(tmp_path / "page.md", tmp_path)
