"""`capneg demo` and `capneg init`: the first steps."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Final

from capneg_ops.cli._flags import AddCommand
from capneg_ops.output import Exit
from capneg_ops.process import run_until_stopped
from capneg_schemas.errors import InvalidInput

_NAMES: Final = ("request.yaml", "descriptor.yaml", "policy.yaml")


def add_commands(add: AddCommand) -> None:
    add("demo", "show negotiations and calls on a temporary stack", run_demo)
    _init_flags(add("init", "write a starter descriptor, request and policy", run_init))


def run_demo(_: Namespace) -> Exit:
    import tempfile

    from capneg_ops.admin.folder import Folder
    from capneg_ops.stack.demo import show_demo

    with tempfile.TemporaryDirectory(prefix="capneg-demo-") as folder:
        finished = run_until_stopped(show_demo(Folder(Path(folder))))
    return Exit.SUCCESS if finished else Exit.INTERRUPTED


def _init_flags(command: ArgumentParser) -> None:
    command.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")


def run_init(arguments: Namespace) -> Exit:
    from capneg_ops.starter import starter_text

    folder: Path = arguments.folder
    paths = [folder / name for name in _NAMES]
    for path in paths:
        if path.exists():
            raise InvalidInput("exists already, so nothing was written", source=str(path))
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        path.write_text(starter_text(path.name), encoding="utf-8")
        print(f"wrote {path}")
    request, descriptor, policy = (shlex.quote(str(path)) for path in paths)
    print(f"next: capneg check {request} {descriptor} --policy {policy}")
    return Exit.SUCCESS
