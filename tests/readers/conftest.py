import json
import logging

import pytest

import capneg
from capneg_ops.cli import main


@pytest.fixture
def save(tmp_path):
    def write(content, name="provider.json"):
        path = tmp_path / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


@pytest.fixture
def read(save):
    return lambda content, name="provider.json", **options: capneg.load(
        save(content, name), **options
    )


@pytest.fixture
def warned():
    """The warnings so far, whatever handler the command line has installed."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("capneg").addHandler(handler)
    yield lambda: "\n".join(lines)
    logging.getLogger("capneg").removeHandler(handler)


@pytest.fixture
def describe(capsys, monkeypatch):
    """Run `capneg describe --json`, and give the descriptor or the error's message."""
    for variable in ("CAPNEG_HEADERS", "CAPNEG_SECRET_KEY"):
        monkeypatch.delenv(variable, raising=False)

    def run(*arguments, code=0):
        status = main(["describe", "--json", *map(str, arguments)])
        output = capsys.readouterr()
        assert status == code, output
        shown = json.loads(output.out)
        return shown["error"]["message"] if code else shown

    return run
