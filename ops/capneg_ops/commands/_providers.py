"""Read a provider as the flags of `provider_flags` say."""

import os
from argparse import Namespace

from capneg._readers import load_provider
from capneg._readers.files import read_text
from capneg._readers.providers import Reading
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import InvalidInput


def provider(arguments: Namespace, path: str | os.PathLike[str]) -> Descriptor:
    return load_provider(path, **reading(arguments)._asdict())


def reading(arguments: Namespace) -> Reading:
    secret = arguments.secret_key
    if arguments.secret_key_file is not None:
        secret = read_text(arguments.secret_key_file)[0].rstrip("\r\n")
    if secret == "":
        # As from an unset shell variable. It must not pass for "nothing to verify".
        raise InvalidInput("the secret key is empty", code="usage")
    return Reading(
        arguments.agent, arguments.keys, secret, os.environ.get("CAPNEG_SECRET_KEY") or None
    )
