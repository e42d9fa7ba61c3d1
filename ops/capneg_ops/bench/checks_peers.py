"""The peers' checks of the same call. Each function raises ImportError without its package."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from capneg_schemas.errors import Denied


class Call(NamedTuple):
    tool: str
    path: str
    is_holders: bool = True


class Checker(NamedTuple):
    """`prepare` does the caller's part, untimed. `check` takes what it made, and may deny."""

    prepare: Callable[[Call], Any]
    check: Callable[[Any], object]


_BISCUIT_TERMS = """check if call("planner", $tool, $path, $now), {tools}.contains($tool),
    %s, !$path.contains("/.env"), $now < {end};"""


def biscuit(tools: Sequence[str], folders: Sequence[str]) -> Checker:
    """The token is parsed and verified once. One fact and one check is the fastest form found."""
    import biscuit_auth

    within = " || ".join(f'$path.starts_with("{folder}/")' for folder in folders)
    values: Any = {"tools": set(tools), "end": int(time.time()) + 900}
    builder = biscuit_auth.BiscuitBuilder(_BISCUIT_TERMS % within, values)
    token = builder.build(biscuit_auth.KeyPair().private_key)
    policy = biscuit_auth.Policy("allow if true")

    def prepare(call: Call) -> dict[str, str]:
        return {"who": "planner" if call.is_holders else "x", "tool": call.tool, "path": call.path}

    def check(call: Any) -> object:
        call["now"] = int(time.time())
        authorizer = biscuit_auth.AuthorizerBuilder()
        authorizer.add_fact(biscuit_auth.Fact("call({who}, {tool}, {path}, {now})", call))
        authorizer.add_policy(policy)
        try:
            return authorizer.build(token).authorize()
        except biscuit_auth.AuthorizationError as error:
            # It gives up after a millisecond by the wall clock, which a busy machine can pass.
            if "execution limits" in str(error):
                return check(call)
            raise Denied(str(error)) from None

    return Checker(prepare, check)


def tenuo(tools: Sequence[str], folder: str) -> Checker:
    """The warrant is parsed once, and has one folder and no forbid."""
    import tenuo
    from tenuo.exceptions import TenuoError

    root, holder, thief = (tenuo.SigningKey.generate() for _ in range(3))
    granted = {tool: {"path": tenuo.Subpath(folder)} for tool in tools}
    warrant = tenuo.Warrant.mint(
        keypair=root, capabilities=granted, ttl_seconds=900, holder=holder.public_key
    )
    authorizer = tenuo.Authorizer(trusted_roots=[root.public_key])

    def prepare(call: Call) -> tuple[str, dict[str, str], bytes]:
        key, arguments = holder if call.is_holders else thief, {"path": call.path}
        return call.tool, arguments, warrant.sign(key, call.tool, arguments, int(time.time()))

    def check(call: Any) -> object:
        try:
            return authorizer.authorize_one(warrant, *call)
        except TenuoError as error:
            raise Denied(str(error)) from None

    return Checker(prepare, check)
