"""`capneg check`: the decision, with no servers."""

from argparse import Namespace

from capneg._readers import load_as
from capneg.engine import Party, Rules, judge
from capneg_ops.commands import _inputs
from capneg_ops.output import Exit, describe_decision, print_json
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.errors import InvalidInput


def run(arguments: Namespace) -> Exit:
    if [arguments.request, arguments.provider, arguments.policy].count("-") > 1:
        raise InvalidInput("only one document can come from standard input", code="usage")
    request = load_as(arguments.request, Request)
    offer = load_as(arguments.provider, Descriptor)
    rules = Rules(
        _inputs.policy(arguments),
        Party(request.agent, _inputs.labels(arguments.requester_label, "--requester-label")),
        Party(offer.agent, _inputs.labels(arguments.provider_label, "--provider-label")),
    )
    decision = judge(request, offer, rules).decision
    if arguments.json:
        print_json(decision.to_dict())
    else:
        print(f"{request.agent} asks {offer.agent}:", "\n".join(describe_decision(decision)))
    return Exit.SUCCESS if decision.agreed else Exit.REFUSED
