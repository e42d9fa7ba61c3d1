import datetime
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import capneg
from capneg_ops.admin.folder import Folder, Ports, new_state
from capneg_ops.stack import servers
from capneg_ops.stack.network import free_ports
from tests.support.documents import needing, offering
from tests.support.processes import cli, is_running
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.waiting import wait_for

ONE_WORKER = ("--workers", "1")


async def negotiate_alone(stack):
    async with stack.connect("solo") as agent:
        await agent.advertise(offering(agent, "read_file"))
        return await agent.negotiate("solo", needing(agent))


async def test_a_stack_keeps_its_ports_agents_policy_and_audit(tmp_path):
    with running_stack(tmp_path, OPEN_POLICY, *ONE_WORKER) as stack:
        assert "no decisions yet" in stack.command("audit", "list").stdout
        assert json.loads(stack.command("audit", "list", "--json").stdout) == []
        assert "is in use" in stack.cli("up", code=2).stderr
        stack.command("enroll", "solo")
        first, before = await negotiate_alone(stack), stack.info
        stack.process.send_signal(signal.SIGINT)
        assert stack.process.wait(30) == 0
    assert not (stack.folder / "stack.json").exists()
    assert "cannot reach NATS" in stack.command("enroll", "late", code=3).stderr
    assert "policy set" not in stack.log.read_text()

    with running_stack(tmp_path, {"rules": []}) as stack:
        assert "capneg policy set" in stack.log.read_text()
        second, after = await negotiate_alone(stack), stack.info
        assert [record.grant_id for record in await stack.records("solo")] == [first.id, second.id]
        assert (after["nats_url"], after["redis_url"]) == (before["nats_url"], before["redis_url"])
        assert after["metrics_urls"][:1] == before["metrics_urls"]
        assert len(after["pids"]["workers"]) == 2

        stack.cli("policy", "set", "-", input="rules: [{nmae: a}]", code=2)
        await negotiate_alone(stack)
    assert stack.process.returncode == 0


@pytest.mark.skipif("sys.platform != 'linux'")
def test_children_end_even_if_the_supervisor_is_killed(tmp_path):
    with running_stack(tmp_path, OPEN_POLICY, *ONE_WORKER) as stack:
        pids = stack.pids
        assert all(map(is_running, pids))
        stack.process.kill()
        stack.process.wait()
        wait_for(lambda: not any(map(is_running, pids)))


@pytest.fixture
def folder(tmp_path):
    nats, redis = free_ports(2)
    made = Folder(tmp_path)
    made.write(new_state(Ports(nats, redis, ())), "nats://127.0.0.1", "redis://127.0.0.1", None)
    return made


def test_a_port_that_one_process_has_chosen_is_not_chosen_by_another():
    chosen = free_ports(1)
    script = (
        "from capneg_ops.stack import network\n"
        f"network._PORTS = range({chosen[0] - 128}, {chosen[0] + 129})\n"
        "while True: print(*network.free_ports(1), flush=True)"
    )
    other = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    others = [int(port) for port in other.stdout.split()]
    assert b"found no 1 free ports" in other.stderr
    assert len(others) == len(set(others)) > 100
    assert chosen[0] not in others
    socket.create_server(("127.0.0.1", chosen[0])).close()


def test_a_port_that_was_taken_meanwhile_is_named(folder):
    ports = folder.read_state().ports
    with socket.create_server(("127.0.0.1", ports.redis)):
        assert f"redis needs port {ports.redis}" in cli("up", "--dir", folder.path, code=3).stderr
    socket.create_server(("127.0.0.1", ports.nats)).close()


def test_a_folder_of_a_later_format_or_without_its_keys_is_left_alone(folder):
    later = folder.state.read_text().replace('"format": 1', '"format": 2')
    folder.state.write_text(later)
    assert "state.json: format: is 2" in cli("up", "--dir", folder.path, code=2).stderr
    assert folder.state.read_text() == later
    folder.state.unlink()
    refused = cli("up", "--dir", folder.path, "--policy", "-", input="rules: []", code=2)
    assert "state.json: is missing" in refused.stderr


@pytest.mark.parametrize(
    ("platform", "command"),
    [
        ("linux", "apt-get install nats-server redis-server"),
        ("darwin", "brew install nats-server redis"),
    ],
)
def test_a_missing_server_is_named_with_the_command_that_installs_it(
    monkeypatch, platform, command
):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(servers, "_ALSO_SEARCHED", ())
    monkeypatch.setattr(servers.sys, "platform", platform)
    with pytest.raises(capneg.Unavailable, match=f"{command}$"):
        servers.find_programs()


def self_signed(folder, name):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(loopback, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(secret)
    return folder / f"{name}.crt", folder / f"{name}.key"


async def test_agents_connect_over_tls_and_only_to_the_right_certificate(tmp_path):
    """A trap of nats-py: a wrong certificate hangs the connection's closing
    (https://github.com/nats-io/nats.py/issues/718). capneg bounds that too, and names TLS."""
    certificate, key = self_signed(tmp_path, "ours")
    tls = ["--tls-cert", certificate, "--tls-key", key, "--tls-ca", certificate]
    with running_stack(tmp_path, OPEN_POLICY, *ONE_WORKER, *tls) as stack:
        assert stack.info["nats_url"].startswith("tls://127.0.0.1:")
        stack.command("enroll", "solo")
        assert (await negotiate_alone(stack)).decision.outcome == "agreed"

        credentials = json.loads(stack.creds("solo").read_text())
        credentials["bus"]["ca"] = self_signed(tmp_path, "other")[0].read_text()
        with pytest.raises(capneg.InvalidInput, match=r"TLS with NATS .* failed"):
            await capneg.connect(json.dumps(credentials))


def test_only_a_nats_with_both_fixes_is_safe():
    safe = ["v2.12.10", "v2.12.15", "2.14.2", "v2.14.10", "v2.15.0-RC.1", "v3.0.0"]
    unsafe = ["v2.9.10", "v2.10.27", "v2.11.20", "v2.12.9", "v2.13.11", "v2.14.1", "v2.14.2-RC.1"]
    assert list(filter(servers.is_safe_nats, [*safe, *unsafe, "", "devel"])) == safe


@pytest.fixture
def opening(tmp_path, monkeypatch):
    """Makes the machine's NATS state a version. Returns the flags that open it."""

    def stating(version):
        (program := tmp_path / "bin" / "nats-server").parent.mkdir()
        program.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && exec echo "nats-server: {version}"\n'
            f'exec "{servers.find_programs()[0]}" "$@"\n'
        )
        program.chmod(0o700)
        monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
        certificate, key = self_signed(tmp_path, "ours")
        tls = ["--tls-cert", certificate, "--tls-key", key, "--tls-ca", certificate]
        return ["--listen", "0.0.0.0", "--public-host", "127.0.0.1", *tls]

    return stating


def test_a_nats_that_anyone_can_crash_is_not_opened(tmp_path, opening):
    flags = "--dir", tmp_path / "stack", "--policy", "-", *opening("v2.12.9")
    said = cli("up", *flags, input="rules: []", code=2).stderr
    assert all(word in said for word in ("v2.12.9", "2.12.10", "2.14.2", "--nats-is-patched"))
    assert not (tmp_path / "stack").exists()


@pytest.mark.parametrize(("version", "word"), [("v2.14.2", []), ("v2.9.10", ["--nats-is-patched"])])
async def test_a_safe_or_patched_nats_is_opened(tmp_path, opening, version, word):
    with running_stack(tmp_path, OPEN_POLICY, *ONE_WORKER, *opening(version), *word) as stack:
        stack.command("enroll", "solo")
        assert (await negotiate_alone(stack)).decision.outcome == "agreed"


def test_a_log_does_not_grow_without_end(stack):
    log = stack.folder / "logs/redis.log"
    with log.open("ab") as file:
        file.truncate(33 << 20)
    wait_for(lambda: log.stat().st_size < 1 << 20)
    old = log.with_name("redis.old.log")
    assert old.stat().st_size >= 33 << 20
    old.unlink()
