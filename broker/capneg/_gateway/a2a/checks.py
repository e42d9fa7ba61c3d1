"""Hold a call against a grant. Nothing here can tell which skill a message is for."""

from typing import Final

from capneg._gateway.a2a import dialects, media
from capneg._gateway.a2a.calls import Call
from capneg._gateway.a2a.cards import Card
from capneg._gateway.a2a.owners import Kind, Owners
from capneg._gateway.jsonrpc import INVALID_PARAMS, Fault
from capneg._gateway.permit import Permit
from capneg_schemas.errors import Denied

_ERROR_FOR: Final = {
    "input": dialects.CONTENT_TYPE_UNSUPPORTED,
    "output": dialects.CONTENT_TYPE_UNSUPPORTED,
    dialects.PUSH: dialects.PUSH_UNSUPPORTED,
}


def check_version(call: Call, permit: Permit) -> None:
    agreed = dialects.agreed_dialect(permit.agreed)
    if agreed != call.version:
        spoken = f"A2A {agreed}" if agreed else "something else than A2A over JSON-RPC"
        raise dialects.wrong_version(f"the grant is for {spoken}, but this is A2A {call.version}")


def check_skills(card: Card, permit: Permit, *, agent_checks_skills: bool) -> None:
    missing = card.skills.keys() - set(permit.agreed.skills)
    if missing and len(missing) == len(card.skills):
        raise Denied("the grant covers none of the agent's skills", code="not_granted")
    if missing and not agent_checks_skills:
        raise Denied(
            "the grant covers only some of the agent's skills, and a request does not say which "
            "it is for: get them all, or have the agent check them (--agent-checks-skills)",
            code="skills_unchecked",
        )


def check_features(call: Call, card: Card, permit: Permit) -> None:
    for feature in call.features:
        if feature not in permit.agreed.features:
            raise _not_granted(feature)
    for uri in card.required_extensions if call.method.action == "send" else ():
        if uri not in call.activated:
            problem = f"the agent requires the extension {uri!r}: name it in A2A-Extensions"
            raise Fault(dialects.EXTENSION_REQUIRED, problem, code="extension_required")


def check_webhook(call: Call, card: Card, permit: Permit) -> None:
    """What the agent posts to a webhook does not pass the proxy, so no part can be withheld."""
    if call.webhook is None:
        return
    granted, offered = media.granted_outputs(permit.agreed), media.outputs_in(card.features)
    if missing := ", ".join(f"output:{each}" for each in offered if each not in granted):
        problem = f"a webhook gets all of the agent's output, so it also needs {missing[:500]}"
        raise Fault(dialects.PUSH_UNSUPPORTED, problem, code="not_granted")


def check_tenant(call: Call, tenant: str) -> None:
    for named in call.tenants:
        if named != tenant:
            raise Denied(f"the grant does not cover tenant {named[:200]!r}", code="not_granted")


def check_ownership(call: Call, owners: Owners, holder: str) -> None:
    named: dict[Kind, list[str]] = {"task": call.tasks, "context": call.contexts}
    for kind, names in named.items():
        if not all(owners.owns(holder, kind, name) for name in names):
            raise unknown(kind)


def unknown(kind: Kind) -> Fault:
    """The same for another holder's as for one that never was."""
    if kind == "task":
        return Fault(dialects.TASK_NOT_FOUND, "the task is not found", code="unknown_task")
    problem = "the context is not found: leave contextId out, and the agent starts one"
    return Fault(INVALID_PARAMS, problem, code="unknown_context")


def output_modes(call: Call, permit: Permit) -> list[str]:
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
    number = _ERROR_FOR.get(feature.partition(":")[0], dialects.OPERATION_UNSUPPORTED)
    return Fault(number, f"the grant does not cover feature {feature[:200]!r}", code="not_granted")
