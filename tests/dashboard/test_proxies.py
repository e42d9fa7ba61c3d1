"""The page over its own TLS, and behind nginx, which adds TLS."""

import contextlib
import socket

import pytest
from playwright.async_api import expect

from capneg_ops.stack.network import free_ports
from tests.dashboard.support import dashboard, installed
from tests.deployment.shared_nats import certificate
from tests.support.documents import needing
from tests.support.processes import background
from tests.support.waiting import wait_for

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    {temporary}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate tls.crt;
        ssl_certificate_key tls.key;
        root nothing;
        location {location} {{ {directives} }}
    }}
}}
"""


@contextlib.contextmanager
def nginx(folder, port, location, directives):
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    settings = {"port": port, "location": location, "directives": directives}
    (folder / "nginx.conf").write_text(NGINX.format(temporary=temporary, **settings))
    command = [installed("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
    with background(command, folder / "nginx.log") as process:
        wait_for(lambda: process.poll() is not None or listens())
        assert process.poll() is None, (folder / "nginx.log").read_text()
        yield


async def revokes_at(page, url, address, coder, planner):
    grant, requested = await planner.negotiate(coder.name, needing(planner)), []
    page.on("request", lambda request: requested.append(request.url))
    await page.goto(f"{url}#list=grants&q={planner.name}")
    await expect(page.locator("#health")).to_contain_text("2 workers up")
    await expect(page.locator("html")).to_have_css("background-color", "rgb(244, 245, 247)")
    await expect(page.locator("#list td.id")).to_have_text([grant.id])
    await page.reload()
    await page.get_by_role("button", name="Revoke the grant").click()
    await page.locator("#confirm").click()
    await expect(page.locator("#news")).to_have_text("1 grant ended.")
    await expect(page.locator("#list")).to_contain_text("No live grant matches")
    assert page.url.startswith(f"{address}/#")
    assert all(each.startswith(address) for each in requested)


async def test_the_page_over_its_own_tls(page, stack, coder, planner, tmp_path):
    tls = "--tls-cert", certificate(tmp_path), "--tls-key", tmp_path / "tls.key"
    with dashboard(tmp_path, "--dir", stack.folder, *tls) as url:
        assert url.startswith("https://")
        await revokes_at(page, url, url.partition("/?")[0], coder, planner)


@pytest.mark.parametrize(
    ("prefix", "location", "directives"),
    [
        ("", "/", "proxy_pass {};"),
        ("", "/", "proxy_pass {}; proxy_set_header Host $host;"),
        ("/ops/capneg", "/ops/capneg/", "proxy_pass {}/;"),
        ("/ops/capneg", "/ops/capneg", "proxy_pass {}; proxy_set_header Host $http_host;"),
    ],
    ids=["root", "root, host kept", "prefix taken off", "prefix left on"],
)
async def test_the_page_behind_a_proxy(
    page, stack, coder, planner, tmp_path, prefix, location, directives
):
    certificate(tmp_path)
    outer, inner = free_ports(2)
    address, listen = f"https://localhost:{outer}{prefix}", f"127.0.0.1:{inner}"
    flags = "--dir", stack.folder, "--listen", listen, "--public-url", address
    with (
        nginx(tmp_path, outer, location, directives.format(f"http://{listen}")),
        dashboard(tmp_path, *flags) as url,
    ):
        assert url.startswith(f"{address}/?token=")
        # As someone would type it, with no slash after the prefix.
        await revokes_at(page, url.replace("/?", "?"), address, coder, planner)
