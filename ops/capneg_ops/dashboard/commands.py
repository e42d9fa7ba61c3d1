"""The commands that an empty page suggests, as they must be typed on this machine."""

import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import Final

from capneg_ops.admin.control import Control

_PROVIDER: Final = "example-provider"
_REQUESTER: Final = "example-requester"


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

    async def negotiate(self, visitor: Control) -> list[str]:
        if not (place := self._place_for(visitor)):
            return []

        def piped(agent: str, document: dict[str, object], *command: str) -> str:
            text = shlex.quote(json.dumps({"agent": agent} | document))
            credentials = _agents(place) / f"{agent}.creds"
            return f"echo {text} | {_capneg(*command, '-', '--creds', credentials)}"

        offer = piped(_PROVIDER, {"tools": ["read_file"]}, "advertise")
        ask = piped(_REQUESTER, {"require": {"tools": ["read_file"]}}, "request", _PROVIDER)
        return [*await self.enrol(visitor), f"{offer} &", ask]

    def start_worker(self, visitor: Control) -> list[str]:
        place = self._place_for(visitor)
        has_credentials = place and (place / "worker.creds").exists()
        return [_capneg("worker", "--dir", place)] if has_credentials else []

    def _place_for(self, visitor: Control) -> Path | None:
        return self._deployment if self._may_enrol and visitor.operator.has("admin") else None


def _agents(place: Path) -> Path:
    return (place if place.is_dir() else place.parent) / "agents"


def _flags(place: Path) -> tuple[object, ...]:
    return ("--dir", place) if place.is_dir() else ("--creds", place, "--out", _agents(place))


def _capneg(*arguments: object) -> str:
    # By its whole path, as the reader's shell may lack this environment, like that of `ops/run`.
    program = Path(found).absolute() if (found := shutil.which(sys.argv[0])) else "capneg"
    return shlex.join(map(str, (program, *arguments)))
