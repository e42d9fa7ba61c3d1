"""The commands that an empty page suggests, as they must be typed on this machine."""

import json
import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import Any, Final

from msgspec.structs import replace

from capneg import engine
from capneg_ops.admin.control import Control
from capneg_schemas.documents import Descriptor, Policy, Request, Rule, convert

# The policy that `capneg init` writes admits this pair, for this tool.
_PROVIDER: Final = "coder-example"
_REQUESTER: Final = "planner-example"
_TOOLS: Final = {"tools": ["read_file"]}
_OFFER: Final = {"agent": _PROVIDER, **_TOOLS}
_REQUEST: Final = {"agent": _REQUESTER, "require": _TOOLS}
_RULE: Final = {
    "name": "dashboard-example",
    "match": {"requester": _REQUESTER, "provider": _PROVIDER},
    "allow": _TOOLS,
}


class Commands:
    """Each method gives lines for a shell, or none if none would work for that visitor.

    `deployment` is the folder, or the file of credentials, that the dashboard was started with.
    """

    def __init__(self, deployment: Path | None, control: Control) -> None:
        self._deployment = deployment and deployment.absolute()
        self._may_enrol = control.operator.has("admin")

    async def enrol(self, visitor: Control) -> list[str]:
        if not (place := self._place_for(visitor)):
            return []
        names = [n for n in (_PROVIDER, _REQUESTER) if not await visitor.registry.enrolment(n)]
        return [_capneg("enroll", *names, *_flags(place))] if names else []

    async def negotiate(self, visitor: Control) -> dict[str, Any]:
        """`commands`, or else the `obstacle` that they would meet, with a rule that lifts it."""
        if not (place := self._place_for(visitor)):
            return {}
        registry = visitor.registry
        policy = (
            (await registry.policy()).value if await registry.has_policy() else Policy(rules=())
        )
        if why := _refusal(policy):
            wider = replace(policy, rules=(*policy.rules, convert(_RULE, Rule, "example")))
            return {"obstacle": {"why": why, "rule": not _refusal(wider) and json.dumps(_RULE)}}

        def piped(document: dict[str, Any], *command: str) -> str:
            text = shlex.quote(json.dumps(document))
            credentials = _agents(place) / f"{document['agent']}.creds"
            return f"echo {text} | {_capneg(*command, '-', '--creds', credentials)}"

        offer, ask = piped(_OFFER, "advertise"), piped(_REQUEST, "request", _PROVIDER)
        return {"commands": [*await self.enrol(visitor), f"{offer} &", ask]}

    def start_worker(self, visitor: Control) -> list[str]:
        place = self._place_for(visitor)
        has_credentials = place and (place / "worker.creds").exists()
        return [_capneg("worker", "--dir", place)] if has_credentials else []

    def _place_for(self, visitor: Control) -> Path | None:
        return self._deployment if self._may_enrol and visitor.operator.has("admin") else None


def _refusal(policy: Policy) -> str | None:
    rules = engine.Rules(policy, engine.Party(_REQUESTER, {}), engine.Party(_PROVIDER, {}))
    request, offer = convert(_REQUEST, Request, "example"), convert(_OFFER, Descriptor, "example")
    now = int(time.time())
    findings = engine.judge(request, offer, rules, now).at(now).decision.findings
    return next((each.message for each in findings if each.severity == "error"), None)


def _agents(place: Path) -> Path:
    return (place if place.is_dir() else place.parent) / "agents"


def _flags(place: Path) -> tuple[object, ...]:
    return ("--dir", place) if place.is_dir() else ("--creds", place, "--out", _agents(place))


def _capneg(*arguments: object) -> str:
    # By its whole path, as the reader's shell may lack this environment, like that of `ops/run`.
    program = Path(found).absolute() if (found := shutil.which(sys.argv[0])) else "capneg"
    return shlex.join(map(str, (program, *arguments)))
