import contextlib
import os
import shutil

import httpx
import pytest

from tests.support.processes import CAPNEG, background
from tests.support.waiting import wait_for

MARKUP = "<img src=x onerror=alert(1)>"


def installed(*names):
    """The first of these programs that is there. Outside CI, a test skips without any."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    if found := next(filter(None, (shutil.which(name, path=path) for name in names)), None):
        return found
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return stop(f"{names[0]} is not installed")


@contextlib.contextmanager
def dashboard(folder, *flags):
    """Runs `capneg dashboard`, and yields the address that it prints."""
    (log := folder / "dashboard.log").write_text("")
    with background([CAPNEG, "dashboard", *flags], log) as process:
        wait_for(lambda: process.poll() is not None or "?token=" in log.read_text())
        assert process.poll() is None, log.read_text()
        yield next(word for word in log.read_text().split() if "?token=" in word)
    assert "Traceback" not in log.read_text(), log.read_text()


def client_for(url):
    """For the dashboard at an address with a token."""
    address, _, token = url.partition("?token=")
    headers = {"authorization": f"Bearer {token}"}
    # Plain HTTP has no use for the authorities, which are slow to load.
    return httpx.AsyncClient(
        base_url=address, headers=headers, trust_env=False, verify=False, timeout=30
    )


async def read(client, path, **parameters):
    response = await client.get(f"api/{path}", params=parameters)
    assert response.status_code == 200, response.text
    return response.json()
