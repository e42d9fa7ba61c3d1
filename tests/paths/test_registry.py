"""What is remembered of other gateways never hides one that has started or stopped."""

import os

from capneg._paths.registry import OwnFiles, registered, running, state_folder

FILES = OwnFiles(["/etc/request.yaml"], ["/etc/agent.creds"])


def test_each_look_shows_the_gateways_that_run_now(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert list(running()) == []
    with registered(FILES):
        assert list(running()) == [FILES]
        with registered(other := OwnFiles([], ["/etc/other.creds"])):
            assert sorted(running()) == [other, FILES]
        assert list(running()) == [FILES]
    assert list(running()) == []


def test_an_entry_that_was_seen_half_written_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    entry = state_folder() / "running" / f"{os.getpid()}-a"
    entry.parent.mkdir(parents=True)
    entry.write_text('{"kept": ["/etc/request.yaml"], ')
    assert list(running()) == []
    entry.write_text('{"kept": ["/etc/request.yaml"], "secret": ["/etc/agent.creds"]}')
    assert list(running()) == [FILES]
