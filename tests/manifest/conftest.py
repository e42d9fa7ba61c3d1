import json
import time
from typing import NamedTuple

import pytest

from capneg_ops import cli
from tests.manifest.support import NOW


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Both implementations read the same stopped clock."""

    def set_to(seconds):
        monkeypatch.setattr(time, "time", lambda: seconds)

    monkeypatch.delenv("CAPNEG_SECRET_KEY", raising=False)
    set_to(NOW)
    return set_to


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in this process. An object among the words is saved as a file."""
    monkeypatch.chdir(tmp_path)

    def word(index, value):
        if isinstance(value, str) or hasattr(value, "__fspath__"):
            return str(value)
        data = value.to_dict() if hasattr(value, "to_dict") else value
        (tmp_path / f"{index}.json").write_text(json.dumps(data))
        return f"{index}.json"

    def run_command(command, *rest, main=cli.main):
        words = command.split() + [word(*pair) for pair in enumerate(rest)]
        try:
            code = main(words)
        except SystemExit as stop:
            code = stop.code
        return Result(code, *capsys.readouterr())

    return run_command
