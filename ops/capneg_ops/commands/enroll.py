"""`capneg enroll`: keys and credentials for agents."""

import asyncio
from argparse import Namespace

from capneg_ops.commands import _inputs
from capneg_ops.enrolment import enrol
from capneg_ops.output import Exit, print_json
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput
from capneg_schemas.fields import agent_name


def run(arguments: Namespace) -> Exit:
    names = [agent_name(name, "NAME") for name in arguments.names]
    labels = _inputs.labels(arguments.label, "--label")
    public_key = _inputs.public_key(arguments)
    if public_key and len(names) > 1:
        raise InvalidInput("a key belongs to one agent, so give one name", field="--public-key")
    operator = _inputs.credentials(arguments, OperatorCredentials)
    folder = _inputs.agents_folder(arguments)

    async def enrol_all() -> list[dict[str, str]]:
        enrolled = []
        async for name, path in enrol(operator, names, folder, labels, public_key):
            enrolled.append({"name": name, "credentials": str(path)})
            if not arguments.json:
                print(f"enrolled {name}: {path}")
        return enrolled

    enrolled = asyncio.run(enrol_all())
    if arguments.json:
        print_json(enrolled)
    return Exit.SUCCESS
