"""`capneg init`: three commented documents that agree."""

import shlex
from argparse import Namespace
from importlib.resources import files
from pathlib import Path
from typing import Final

from capneg_ops.output import Exit
from capneg_schemas.errors import InvalidInput

_NAMES: Final = ("request.yaml", "descriptor.yaml", "policy.yaml")


def starter(name: str) -> str:
    return (files("capneg_ops") / "starter" / name).read_text(encoding="utf-8")


def run(arguments: Namespace) -> Exit:
    folder: Path = arguments.folder
    paths = [folder / name for name in _NAMES]
    for path in paths:
        if path.exists():
            raise InvalidInput("exists already, so nothing was written", source=str(path))
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        path.write_text(starter(path.name), encoding="utf-8")
        print(f"wrote {path}")
    request, descriptor, policy = (shlex.quote(str(path)) for path in paths)
    print(f"next: capneg check {request} {descriptor} --policy {policy}")
    return Exit.SUCCESS
