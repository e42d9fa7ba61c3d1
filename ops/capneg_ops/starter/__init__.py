"""The commented documents that `capneg init` writes and `capneg demo` uses."""

from importlib.resources import files


def starter_text(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")
