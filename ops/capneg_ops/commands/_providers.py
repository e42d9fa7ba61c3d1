"""Read a provider as the flags of `provider_flags` say."""

import os
from argparse import Namespace

from capneg._readers import load_provider
from capneg._readers.providers import Reading
from capneg_ops.commands._secret_key import optional_key
from capneg_schemas.documents import Descriptor


def provider(arguments: Namespace, path: str | os.PathLike[str]) -> Descriptor:
    return load_provider(path, **reading(arguments)._asdict())


def reading(arguments: Namespace) -> Reading:
    key = optional_key(arguments)
    if arguments.secret_key is None and arguments.secret_key_file is None:
        return Reading(arguments.agent, arguments.keys, default_secret_key=key)
    return Reading(arguments.agent, arguments.keys, key)
