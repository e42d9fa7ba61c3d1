"""Hold a call, and the agent's replies to it, to the grant."""

import contextlib
import re
from typing import Final

from capneg._gateway.a2a import media, protocol
from capneg._gateway.a2a.calls import A2aCall
from capneg._gateway.a2a.cards import Card
from capneg._gateway.a2a.owners import Context
from capneg._gateway.a2a.protocol import LEGACY
from capneg._gateway.a2a.results import lists_of_parts
from capneg._gateway.permit import Permit
from capneg._upstream import INVALID_PARAMS, Fault, Message
from capneg_schemas.errors import Denied
from capneg_schemas.wire import MAX_ALIAS_LENGTH

_ERROR_FOR: Final = {
    "input": protocol.CONTENT_TYPE_UNSUPPORTED,
    "output": protocol.CONTENT_TYPE_UNSUPPORTED,
    protocol.PUSH: protocol.PUSH_UNSUPPORTED,
}


def check_version(call: A2aCall, permit: Permit) -> None:
    agreed = protocol.agreed_dialect(permit.agreed)
    if agreed != call.version:
        spoken = f"A2A {agreed}" if agreed else "something else than A2A over JSON-RPC"
        raise protocol.wrong_version(f"the grant is for {spoken}, but this is A2A {call.version}")


def check_skills(card: Card, permit: Permit, *, agent_checks_skills: bool) -> None:
    """A message does not say which skill it is for, so a grant normally needs them all."""
    missing = card.skills.keys() - set(permit.agreed.skills)
    if missing and len(missing) == len(card.skills):
        raise Denied("the grant covers none of the agent's skills", code="not_granted")
    if missing and not agent_checks_skills:
        raise Denied(
            "the grant covers only some of the agent's skills, and a request does not say which "
            "it is for: get them all, or have the agent check them (--agent-checks-skills)",
            code="skills_unchecked",
        )
    for skill in permit.agreed.skills:
        permit.rely_on("skill", skill)


def check_features(call: A2aCall, card: Card, permit: Permit) -> None:
    for feature in call.features:
        if feature not in permit.agreed.features:
            raise _not_granted(feature)
        permit.rely_on("feature", feature)
    for uri in card.required_extensions if call.method.action == "send" else ():
        if uri not in call.activated:
            problem = f"the agent requires the extension {uri!r}: name it in A2A-Extensions"
            raise Fault(protocol.EXTENSION_REQUIRED, problem, code="extension_required")


def check_webhook(call: A2aCall, card: Card, permit: Permit) -> None:
    """What the agent posts to a webhook does not pass the proxy, so no part can be withheld."""
    if call.webhook is None:
        return
    granted, offered = media.granted_outputs(permit.agreed), media.outputs_in(card.features)
    if missing := ", ".join(f"output:{each}" for each in offered if each not in granted):
        problem = f"a webhook gets all of the agent's output, so it also needs {missing[:500]}"
        raise Fault(protocol.PUSH_UNSUPPORTED, problem, code="not_granted")


def check_tenant(call: A2aCall, tenant: str) -> None:
    for named in call.tenants:
        if named != tenant:
            raise Denied(f"the grant does not cover tenant {named[:200]!r}", code="not_granted")


def check_ownership(call: A2aCall, own_tasks: set[str], context: Context | None) -> None:
    if not own_tasks.issuperset(call.tasks):
        raise unknown_task()
    # A list needs no refusal, as it has only the holder's tasks.
    if context is None or context.standing == "own" or call.method.action != "send":
        return
    if context.standing == "taken":
        problem = "the context is not this holder's: choose another contextId, or leave it out"
        raise Fault(INVALID_PARAMS, problem, code="unknown_context")
    if len(name := call.context or "") > MAX_ALIAS_LENGTH or re.search("[\ud800-\udfff]", name):
        problem = f"a new contextId must be valid text of at most {MAX_ALIAS_LENGTH} characters"
        raise Fault(INVALID_PARAMS, problem, code="bad_params")


def unknown_task() -> Fault:
    """Another holder's id gets the same error as one that does not exist."""
    return Fault(protocol.TASK_NOT_FOUND, "the task is not found", code="unknown_task")


def output_modes(call: A2aCall, permit: Permit) -> list[str]:
    """What the agent is told that the caller accepts: the granted ones among those it names."""
    asked = call.params.get("configuration", {}).get("acceptedOutputModes")
    if not asked:
        # Only what the grant names: the plain text that it implies may be nothing the agent has.
        return media.outputs_in(permit.agreed.features)
    granted = media.granted_outputs(permit.agreed)
    if kept := [each for label in asked for each in media.matching(label, granted)]:
        return list(dict.fromkeys(kept))
    raise _not_granted(f"output:{media.media_type(asked[0])}")


def _not_granted(feature: str) -> Fault:
    number = _ERROR_FOR.get(feature.partition(":")[0], protocol.OPERATION_UNSUPPORTED)
    return Fault(number, f"the grant does not cover feature {feature[:200]!r}", code="not_granted")


class OutputFilter:
    """Replaces with a note each part of one call's replies whose media type is not granted.

    The caller still gets the task and the other parts. Each withheld type is recorded once.
    """

    def __init__(self, call: A2aCall, card: Card, permit: Permit) -> None:
        self._call = call
        self._permit = permit
        self._offered = media.outputs_in(card.features)
        self._recorded: set[str] = set()

    def apply(self, reply: Message) -> None:
        # A renewal may have other types than the grant that the call began under.
        granted = media.granted_outputs(self._permit.agreed)
        admits_bare_text = media.admits_bare_text(granted, self._offered)
        for parts in lists_of_parts(reply):
            parts[:] = (
                part
                if admits_bare_text and media.is_bare_text(part)
                else self._shown(part, granted)
                for part in parts
            )

    def _shown(self, part: object, granted: list[str]) -> object:
        for media_type in media.types_of(part):
            if media_type not in granted:
                self._record(feature := f"output:{media_type}")
                return part if self._permit.observe else self._note(feature)
        return part

    def _record(self, feature: str) -> None:
        if feature not in self._recorded:
            self._recorded.add(feature)
            items = ("reply", self._call.name), ("feature", feature)
            with contextlib.suppress(Denied), self._permit.checking(*items):
                self._permit.require("feature", feature)

    def _note(self, feature: str) -> Message:
        text = f"[capneg withheld a part: the grant does not cover feature {feature[:200]!r}]"
        kind = {"kind": "text"} if self._call.version == LEGACY else {}
        return {**kind, "text": text, "metadata": {"capneg": "not_granted"}}
