"""`capneg check`: the decision, with no servers."""

from argparse import Namespace

from capneg.engine import Row
from capneg_ops.commands._offline import OfflineBroker
from capneg_ops.output import Exit, describe_decision, print_json, table
from capneg_schemas.errors import InvalidInput


def run(arguments: Namespace) -> Exit:
    if [arguments.request, arguments.provider, arguments.policy].count("-") > 1:
        raise InvalidInput("only one document can come from standard input", code="usage")
    broker = OfflineBroker(arguments)
    request, offer = broker.request(arguments.request), broker.provider(arguments.provider)
    decision = broker.decide(request, offer)
    if arguments.json:
        print_json(decision.to_dict())
    else:
        outcome, *details = describe_decision(decision)
        print(f"{request.agent} asks {offer.agent}: {outcome}")
        if rows := broker.survey(request, offer, decision):
            print("", *(f"  {line}" for line in table([Row._fields, *rows])), "", sep="\n")
        print(*details, sep="\n")
    return Exit.SUCCESS if decision.agreed else Exit.REFUSED
