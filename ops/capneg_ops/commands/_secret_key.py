"""The secret that manifests are signed with, from a flag, a file or the environment."""

import os
from argparse import Namespace

from capneg._readers.files import read_text
from capneg_ops.arguments.shared import KEY_VARIABLE
from capneg_schemas.errors import InvalidInput


def needed_key(arguments: Namespace) -> str:
    """An empty one is returned, and fails the check that it is meant for."""
    key = _given_key(arguments)
    if key is None:
        raise InvalidInput(
            f"give the key with --secret-key, --secret-key-file or {KEY_VARIABLE}", code="usage"
        )
    return key


def optional_key(arguments: Namespace) -> str | None:
    key = _given_key(arguments)
    # As from an unset shell variable: it must not pass for "do not check".
    if key == "":
        raise InvalidInput(
            "the secret key is empty; to go without one, do not give it at all", code="usage"
        )
    return key


def _given_key(arguments: Namespace) -> str | None:
    if arguments.secret_key_file is not None:
        return read_text(arguments.secret_key_file)[0].rstrip("\r\n")
    given: str | None = arguments.secret_key
    return os.environ.get(KEY_VARIABLE) if given is None else given
