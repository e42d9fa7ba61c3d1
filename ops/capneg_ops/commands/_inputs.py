"""Arguments that several commands read alike."""

import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from capneg._readers import load_as
from capneg._readers.files import read_text
from capneg_schemas.convert import convert
from capneg_schemas.errors import InvalidInput
from capneg_schemas.fields import Labels
from capneg_schemas.policy import Policy

if TYPE_CHECKING:
    from capneg_schemas.credentials import Credentials

T = TypeVar("T", bound="Credentials")


def labels(pairs: list[str], flag: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise InvalidInput(f"{pair!r} is not KEY=VALUE", field=flag)
        if found.setdefault(key, value) != value:
            raise InvalidInput(f"{key!r} is given two values", field=flag)
    return convert(found, Labels, flag)


def policy(arguments: Namespace) -> Policy | None:
    # An empty name, as from an unset shell variable, must not pass for "no policy".
    return None if arguments.policy is None else load_as(arguments.policy, Policy)


def deployment_folder(arguments: Namespace) -> Path | None:
    """From --dir, or from the environment if neither flag is given."""
    if arguments.dir or arguments.creds:
        return Path(arguments.dir) if arguments.dir else None
    named = os.environ.get("CAPNEG_DIR")
    return Path(named) if named else None


def agents_folder(arguments: Namespace) -> Path:
    """Where to write credentials."""
    return Path(arguments.out or (deployment_folder(arguments) or Path()) / "agents")


def public_key(arguments: Namespace) -> str | None:
    from capneg_schemas import pem

    path = arguments.public_key
    return None if path is None else pem.read_key(*read_text(path), "PUBLIC")


def credentials(arguments: Namespace, kind: type[T]) -> T:
    from capneg._readers.credentials import VARIABLE, read_credentials

    folder = deployment_folder(arguments)
    if folder is None:
        if not (arguments.creds or os.environ.get(VARIABLE)):
            raise InvalidInput("name the deployment with --dir or --creds", code="usage")
        return read_credentials(arguments.creds, kind)
    path = folder / f"{kind.__struct_config__.tag}.creds"
    if not path.exists():
        problem = (
            f"has no {path.name}; `capneg up --dir {folder} --policy FILE` makes a stack there"
        )
        raise InvalidInput(problem, source=str(folder))
    return read_credentials(path, kind)
