"""Act as a named operator."""

import json

from capneg._readers import read_credentials
from capneg_schemas.credentials import OperatorCredentials
from tests.support.commands import command


def path_of(stack, name):
    return stack.folder / "operators" / f"{name}.creds"


def credentials_of(stack, name):
    return read_credentials(path_of(stack, name), OperatorCredentials)


def run_as(stack, name, *words, code=0, **options):
    """The command's JSON."""
    done = command(*words, "--creds", path_of(stack, name), "--json", code=code, **options)
    return json.loads(done.stdout)
