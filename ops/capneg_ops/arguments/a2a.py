"""The arguments of `capneg a2a`."""

from capneg_ops.arguments.gateways import identity_flags, listen_flag, serving_flags
from capneg_ops.arguments.shared import Add, commands_of


def add_commands(add: Add) -> None:
    add = commands_of(add("a2a", "enforce grants in front of an A2A agent"))

    serve = add("serve", "advertise an agent's card, and let only granted calls in", "a2a:serve")
    serve.add_argument("--upstream", metavar="URL", required=True, help="the agent, or its card")
    serve.add_argument(
        "--agent-checks-skills",
        action="store_true",
        help="admit grants of only some skills: the agent calls guard.check(skill=...) itself",
    )
    serve.add_argument(
        "--output-type",
        metavar="TYPE",
        action="append",
        default=[],
        help="offer a media type that the agent sends though its card omits it",
    )
    serving_flags(serve)

    connect = add("connect", "let a client on this machine use a provider", "a2a:connect")
    connect.add_argument("provider", metavar="PROVIDER", help="its enrolled name")
    connect.add_argument("--request", metavar="FILE", required=True, help="what to ask for")
    identity_flags(connect)
    listen_flag(connect)
