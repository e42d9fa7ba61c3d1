"""What a gateway sends to an HTTP server, by which way, and what it makes of the answer."""

import asyncio
import contextlib
import errno
import gzip
import json
import os
import select
import socket
import ssl
import sys
import zlib

import httpx
import pytest
import uvloop

from capneg._upstream import MAX_MESSAGE_BYTES, HttpClient, read_leniently
from capneg._urls import proxy_for
from capneg_schemas.errors import InvalidInput, Unavailable
from tests.cli.test_up import self_signed
from tests.support.waiting import PATIENCE

PROXIED = "server.invalid"
"""Only the tests' own proxies are told this name. Nothing looks it up."""


def reply(body=b"ok", *headers, status=200):
    lines = b"".join(header + b"\r\n" for header in headers)
    return b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n%s\r\n%s" % (status, len(body), lines, body)


def trusted(folder, monkeypatch):
    certificate, key = self_signed(folder, "upstream")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return tls


@pytest.fixture(autouse=True)
def no_proxy_is_inherited(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def exits():
    async with contextlib.AsyncExitStack() as exits:
        yield exits


@pytest.fixture
def server(exits):
    """Starts one that gives each request the same bytes. Returns its address and what it heard."""

    async def start(answer, host="127.0.0.1", tls=None, before=None, after=None):
        heard = []

        async def talk(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                if before:
                    await before(reader, writer)
                heard.append((await reader.readuntil(b"\r\n\r\n")).decode().lower())
                writer.write(answer)
                if after:
                    await after(reader, writer)

        try:
            listening = socket.create_server((host, 0))
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
            pytest.skip(f"this machine has no address {host}")
        started = await asyncio.start_server(talk, sock=listening, ssl=tls)
        exits.callback(started.close)
        return f"{host}:{started.sockets[0].getsockname()[1]}", heard

    return start


KEY = {"x-key": "secret"}


async def fetch(url, headers=None, standing=KEY, **options):
    async with (
        contextlib.aclosing(HttpClient(url, standing)) as http,
        http.open("GET", headers or {}, **options) as response,
    ):
        return await response.read()


async def test_no_cookie_is_kept(server, exits):
    address, heard = await server(reply(b"ok", b"set-cookie: a=b", b"connection: close"))
    http = HttpClient(f"http://{address.replace('127.0.0.1', 'localhost')}")
    exits.push_async_callback(http.aclose)
    for _ in range(2):
        async with http.open("GET", {}) as response:
            assert await response.read() == b"ok"
    assert ["cookie" in head for head in heard] == [False, False]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_redirect_takes_no_credential_to_another_origin(server, status):
    elsewhere, heard = await server(reply(b"elsewhere"))
    location = f"location: http://me:secret@{elsewhere}/".encode()
    address, _ = await server(reply(b"", location, status=status))
    url, grant = f"http://a:secret@{address}/?key=secret", {"capneg-grant": "secret"}
    with pytest.raises(Unavailable, match=r"^the upstream redirects to another origin$"):
        await fetch(url, grant)
    assert not heard
    assert await fetch(url, grant, may_leave_origin=True) == b"elsewhere"
    assert [("secret" in head, "authorization" in head) for head in heard] == [(False, False)]


async def test_the_path_goes_as_written_and_a_requests_header_replaces_the_standing_one(server):
    address, heard = await server(reply())
    await fetch(f"http://a:b@{address}/a%2fb%7e?c=%3d", {"X-Key": "other"})
    first, *lines = heard[0].split("\r\n")
    assert first == "get /a%2fb%7e?c=%3d http/1.1"
    assert {"x-key: other", "authorization: basic ytpi", "accept-encoding: identity"} <= set(lines)
    assert "secret" not in heard[0]


async def test_a_reply_may_have_a_long_header_and_counts_at_its_unpacked_size(server):
    headers = b"content-encoding: gzip", b"x-long: " + b"a" * 50_000
    small, _ = await server(reply(gzip.compress(b"ok"), *headers))
    large, _ = await server(reply(gzip.compress(bytes(MAX_MESSAGE_BYTES + 1), 1), *headers))
    assert await fetch(f"http://{small}") == b"ok"
    with pytest.raises(Unavailable, match="larger than 32 MiB"):
        await fetch(f"http://{large}")


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.0 200 OK\n\nok",
        b"HTTP/1.1 103 Early Hints\r\nlink: a\r\n\r\n" + reply(),
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\na: b\r\n\r\n",
        reply() + reply(b"unasked"),
    ],
)
async def test_each_framing_of_a_reply(server, answer):
    address, _ = await server(answer)
    assert await fetch(f"http://{address}") == b"ok"


@pytest.mark.parametrize(
    ("first", "connections"),
    [(reply(), 1), (reply()[:-1], 2)],
)
async def test_only_a_connection_whose_reply_was_read_whole_is_used_again(
    server, exits, first, connections
):
    async def answer_again(reader, writer):
        if await reader.read(1000):
            writer.write(reply())

    address, heard = await server(first, after=answer_again)
    exits.push_async_callback((http := HttpClient(f"http://{address}")).aclose)
    for _ in range(2):
        async with http.open("GET", {}) as response:
            if first == reply()[:-1]:
                assert (await anext(response.chunks())).startswith(b"o")
            else:
                assert await response.read() == b"ok"
    assert len(heard) == connections


async def test_an_extra_response_never_reaches_another_caller(server, exits):
    async def stay_open(reader, writer):
        await reader.read()

    address, heard = await server(reply() + reply(b"unasked"), after=stay_open)
    exits.push_async_callback((http := HttpClient(f"http://{address}")).aclose)
    for caller in ("planner", "tester"):
        async with http.open("GET", {}, caller=caller) as response:
            assert await response.read() == b"ok"
    assert len(heard) == 2


@pytest.mark.parametrize(
    "disturb",
    [lambda writer: writer.write(reply(b"unasked")), lambda writer: writer.write_eof()],
    ids=["extra reply", "closed"],
)
async def test_a_connection_is_not_used_again_if_the_loop_has_yet_to_read_from_it(
    server, exits, disturb
):
    writers = []

    async def stay(reader, writer):
        writers.append(writer)
        await reader.read()

    address, _ = await server(reply(), after=stay)
    exits.push_async_callback((http := HttpClient(f"http://{address}")).aclose)
    async with http.open("GET", {}) as response:
        await response.read()
        stream = response._response.extensions["network_stream"]
    disturb(writers[0])
    # This waits for the bytes to arrive, but gives the loop no turn.
    select.select([stream.get_extra_info("socket")], [], [], PATIENCE)
    async with http.open("GET", {}) as response:
        assert await response.read() == b"ok"


async def test_bytes_after_the_end_of_a_compressed_reply_are_bounded(server):
    address, _ = await server(
        reply(gzip.compress(b"ok") + bytes(4 << 20), b"content-encoding: gzip")
    )
    with pytest.raises(Unavailable, match="past its end"):
        await fetch(f"http://{address}")


@pytest.mark.parametrize("window", [zlib.MAX_WBITS, -zlib.MAX_WBITS], ids=["wrapped", "bare"])
async def test_a_deflated_reply(server, window):
    address, _ = await server(
        reply(zlib.compress(b"ok", wbits=window), b"content-encoding: deflate")
    )
    assert await fetch(f"http://{address}") == b"ok"


@pytest.mark.parametrize("answer", [b"", b"\5", b"\5\0", b"\5\0\5\0\0\1", b"HTTP/1.1 400 X\r\n"])
async def test_a_socks_proxy_that_breaks_off(server, monkeypatch, answer):
    async def break_off(reader, writer):
        await reader.readexactly(3)
        writer.write(answer)
        writer.write_eof()
        await reader.read()
        raise ConnectionError

    proxy, _ = await server(b"", before=break_off)
    monkeypatch.setenv("ALL_PROXY", f"socks5://{proxy}")
    with pytest.raises(Unavailable, match=r"\((Proxy|Connect)Error\)"):
        await fetch(f"http://{PROXIED}")


async def test_a_head_may_not_go_on_for_ever(server):
    address, _ = await server(
        b"HTTP/1.1 200 OK\r\na: " + b"a" * 200_000, after=lambda r, _: r.read()
    )
    with pytest.raises(Unavailable, match="RemoteProtocolError"):
        await asyncio.wait_for(fetch(f"http://{address}"), PATIENCE)


@pytest.mark.parametrize("answer", [b"", b"secret\r\n\r\n", reply(b"cut short")[:-1]])
async def test_a_broken_reply_is_named_and_not_quoted(server, answer):
    address, _ = await server(answer)
    with pytest.raises(Unavailable, match=r"reached, or broke off \(RemoteProtocolError\)$"):
        await fetch(f"http://{address}")


async def test_a_header_cannot_hold_a_line_break(server):
    address, heard = await server(reply())
    with pytest.raises(Unavailable, match="LocalProtocolError"):
        await fetch(f"http://{address}", {"a": "b\r\nc: d"})
    assert not heard


async def test_a_closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match=r"\(ConnectError\)"):
            await fetch(f"http://127.0.0.1:{held.getsockname()[1]}")


async def test_a_slow_reader_gets_the_events_that_came_before_a_break(server, exits):
    may_break, is_broken, events = asyncio.Event(), asyncio.Event(), []

    async def break_off(reader, writer):
        await may_break.wait()
        writer.write(b"9\r\ndata: 2\n\n\r\n")
        writer.close()
        await writer.wait_closed()
        is_broken.set()

    async def read():
        async with http.open("GET", {}) as response:
            async for _, data in response.events():
                events.append(data)
                may_break.set()
                await is_broken.wait()

    start = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n9\r\ndata: 1\n\n\r\n"
    address, _ = await server(start, after=break_off)
    exits.push_async_callback((http := HttpClient(f"http://{address}")).aclose)
    with pytest.raises(Unavailable, match="broke off"):
        await read()
    assert events == ["1", "2"]


async def test_a_certificate_must_be_trusted_and_for_that_host(server, tmp_path, monkeypatch):
    tls = trusted(tmp_path, monkeypatch)
    address, _ = await server(reply(), tls=tls)
    other, _ = await server(reply(), "127.0.0.2", tls)
    assert await fetch(f"https://{address}") == b"ok"
    with pytest.raises(Unavailable, match="ConnectError"):
        await fetch(f"https://{other}")
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(Unavailable, match="ConnectError"):
        await fetch(f"https://{address}")


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "ALL_PROXY"])
async def test_the_environment_names_the_proxy(server, monkeypatch, variable):
    proxy, heard = await server(reply(b"proxy"))
    monkeypatch.setenv(variable, f"a:b@{proxy}")
    assert await fetch(f"http://{PROXIED}", standing={}) == b"proxy"
    assert "proxy-authorization: basic ytpi" in heard[0]


def test_a_proxy_serves_only_its_scheme_and_the_hosts_that_are_not_exempt(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.invalid")
    monkeypatch.setenv("NO_PROXY", "a.invalid, b.invalid")
    urls = f"https://{PROXIED}", f"http://{PROXIED}", "https://b.invalid"
    assert [proxy_for(httpx.URL(url)) for url in urls] == ["http://proxy.invalid", None, None]


@pytest.mark.parametrize(
    ("entry", "exempt"),
    [
        ("*", ["a.invalid", "b.a.invalid", "ba.invalid", "a.invalid:81", "[2001:db8::1]"]),
        ("A.invalid", ["a.invalid", "b.a.invalid", "a.invalid:81"]),
        (".a.invalid", ["b.a.invalid"]),
        ("a.invalid:81", ["a.invalid:81"]),
        ("https://a.invalid", []),
        ("2001:db8::1", ["[2001:db8::1]"]),
    ],
)
def test_the_forms_of_an_exemption(monkeypatch, entry, exempt):
    monkeypatch.setenv("ALL_PROXY", "proxy.invalid")
    monkeypatch.setenv("NO_PROXY", f"other.invalid, {entry}")
    hosts = "a.invalid", "b.a.invalid", "ba.invalid", "a.invalid:81", "[2001:db8::1]"
    assert [host for host in hosts if not proxy_for(httpx.URL(f"http://{host}"))] == exempt


def test_no_spelling_of_this_machine_has_a_proxy(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "proxy.invalid")
    here = ["127.0.0.1", "127.9.8.7", "127.1", "2130706433", "0x7f.1", "127.0.0.1.", "0.0.0.0"]
    here += ["[::1]", "[0:0:0:0:0:0:0:1]", "[::ffff:127.0.0.1]", "[::]"]
    here += ["localhost", "LOCALHOST.", "files.localhost"]
    away = ["192.0.2.1", "[2001:db8::1]", "localhost.invalid", "notlocalhost", "127.0.0.1.invalid"]
    assert [host for host in here + away if proxy_for(httpx.URL(f"http://{host}"))] == away


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
@pytest.mark.parametrize("scheme", ["http", "socks5", "unknown"])
async def test_this_machine_is_reached_directly(server, monkeypatch, host, scheme):
    address, _ = await server(reply(b"direct"), host)
    proxy, heard = await server(reply(b"proxy"))
    monkeypatch.setenv("HTTP_PROXY", f"{scheme}://{proxy}")
    assert (await fetch(f"http://{address}"), heard) == (b"direct", [])


async def test_each_step_of_a_redirect_goes_its_own_way(server, monkeypatch):
    address, _ = await server(reply(b"", f"location: http://{PROXIED}/".encode(), status=307))
    proxy, heard = await server(reply(b"proxy"))
    monkeypatch.setenv("HTTP_PROXY", proxy)
    assert await fetch(f"http://{address}", may_leave_origin=True) == b"proxy"
    assert ["secret" in head for head in heard] == [False]


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_no_proxy_is_handed_credentials_in_a_plain_request(server, monkeypatch, scheme):
    proxy, heard = await server(reply())
    monkeypatch.setenv("HTTP_PROXY", f"{scheme}://{proxy}")
    url = f"http://{PROXIED}"
    secrets = [(url, KEY), (f"{url}?key=secret", {}), (f"http://me:secret@{PROXIED}", {})]
    calls = [fetch(each, standing=headers) for each, headers in secrets]
    for call in (*calls, fetch(url, {"Authorization": "DPoP secret"}, standing={})):
        with pytest.raises(InvalidInput, match=f"add {PROXIED} to NO_PROXY") as refusal:
            await call
        assert "secret" not in str(refusal.value)
    assert not heard


async def test_a_tunnels_proxy_is_not_shown_the_credentials(server, monkeypatch):
    address = f"{PROXIED}:443"
    proxy, heard = await server(reply(status=403))
    monkeypatch.setenv("HTTPS_PROXY", f"http://a:b@{proxy}")
    with pytest.raises(Unavailable, match="ProxyError"):
        await fetch(f"https://{address}")
    assert heard[0].startswith(f"connect {address} ")
    assert ("basic ytpi" in heard[0], "secret" in heard[0]) == (True, False)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_long_reply_through_a_tunnel(tmp_path, monkeypatch, run, scheme):
    tls, body = trusted(tmp_path, monkeypatch), bytes(3 << 20)

    async def talk(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await writer.start_tls(tls)
            await reader.readuntil(b"\r\n\r\n")
            writer.write(reply(body))
            await reader.read()

    async def main():
        secure = tls if scheme == "https" else None
        async with await asyncio.start_server(talk, "127.0.0.1", 0, ssl=secure) as proxy:
            address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
            way = httpx.URL(f"{scheme}://{address}")
            monkeypatch.setattr("capneg._upstream.http.proxy_for", lambda _: way)
            return await fetch(f"https://{address}")

    assert run(main()) == body


def test_a_slow_reader_gets_all_that_a_tls_server_sent_before_it_closed(tmp_path, monkeypatch):
    tls, body = trusted(tmp_path, monkeypatch), bytes(1_300_000)

    async def talk(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(reply(body))

    async def main():
        async with await asyncio.start_server(talk, "127.0.0.1", 0, ssl=tls) as site:
            http, size = HttpClient(f"https://127.0.0.1:{site.sockets[0].getsockname()[1]}"), 0
            async with http.open("GET", {}) as response:
                async for piece in response.chunks():
                    size += len(piece)
                    await asyncio.sleep(0.005)
            await http.aclose()
            return size

    assert uvloop.run(main()) == len(body)


async def test_a_socks_proxy(server, monkeypatch):
    async def shake_hands(reader, writer):
        await reader.readexactly(3)
        writer.write(b"\5\0")
        await reader.readexactly(7 + len(PROXIED))
        writer.write(b"\5\0\0\1" + bytes(6))

    proxy, _ = await server(reply(b"proxy"), before=shake_hands)
    monkeypatch.setenv("ALL_PROXY", f"socks5h://{proxy}")
    assert await fetch(f"http://{PROXIED}") == b"proxy"


@pytest.mark.parametrize(
    "text", ["-0.0", "0.1", "1E2", '"\\ud800"', "9" * 40, '{"a":1,"b":2,"a":3}']
)
def test_a_servers_value_is_read_as_python_reads_it(text):
    (message,) = read_leniently(f'\ufeff{{"jsonrpc":"2.0","id":1,"result":{text}}}'.encode())
    assert repr(message["result"]) == repr(json.loads(text))


def test_what_is_not_quite_json_is_passed_on_as_json():
    values = b'[NaN, Infinity, -Infinity, 1e999, "a\tb\xff"]'
    (message,) = read_leniently(b'{"jsonrpc":"2.0","id":1,"result":%s}' % values)
    most = sys.float_info.max
    assert message["result"] == [None, most, -most, most, "a\tb\ufffd"]


async def test_a_request_that_cannot_be_repeated_is_not_risked_on_a_doubtful_connection(
    server, exits
):
    async def close_unread(reader, writer):
        dropped.append(await reader.read(4))

    dropped = []
    address, heard = await server(reply(), after=close_unread)
    exits.push_async_callback((http := HttpClient(f"http://{address}")).aclose)
    for method in ("GET", "GET", "POST", "POST"):
        async with http.open(method, {}) as response:
            assert await response.read() == b"ok"
    assert (len(heard), dropped) == (4, [b"GET "])


async def test_a_request_that_may_have_run_is_not_sent_again(server, exits):
    async def answer_once_more(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(reply())
        await reader.readuntil(b"\r\n\r\n")

    address, heard = await server(reply(), after=answer_once_more)
    exits.push_async_callback((http := HttpClient(f"http://{address}")).aclose)
    for _ in range(2):
        async with http.open("GET", {}) as response:
            await response.read()
    with pytest.raises(Unavailable, match="broke off"):
        async with http.open("POST", {}):
            pass
    assert len(heard) == 1


async def test_a_redirect_to_https_at_the_same_host_is_followed(server, monkeypatch):
    upgrade = reply(b"", f"location: https://{PROXIED}/".encode(), status=308)
    monkeypatch.setenv("HTTP_PROXY", (await server(upgrade))[0])
    tunnel, heard = await server(reply(status=403))
    monkeypatch.setenv("HTTPS_PROXY", tunnel)
    with pytest.raises(Unavailable, match="ProxyError"):
        await fetch(f"http://{PROXIED}", standing={})
    assert heard[0].startswith(f"connect {PROXIED}:443 ")
    assert not HttpClient(f"https://{PROXIED}").is_same_origin(httpx.URL(f"http://{PROXIED}"))


async def test_a_coding_that_was_not_asked_for_is_named(server):
    address, _ = await server(reply(b"\x0b", b"content-encoding: br"))
    with pytest.raises(Unavailable, match="compressed with br"):
        await fetch(f"http://{address}")
