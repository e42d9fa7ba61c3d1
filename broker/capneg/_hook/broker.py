"""A grant as the authority, confirmed with the broker for each call and reported to its audit."""

import asyncio
from collections.abc import Mapping

from capneg._client.agent import connect
from capneg._guard import Guard
from capneg._guard.known import Verified
from capneg._hook.authority import Authority
from capneg._hook.saved_keys import read_token
from capneg_schemas.errors import Denied


class Broker:
    """It drives a guard's steps itself, so that the audit gets the hook's verdict on the call."""

    suffix = ".grant"

    def __init__(self, creds: str, key: str | None, seconds: float) -> None:
        self._agent = connect(creds, key=key, timeout=seconds)
        self._runner = asyncio.Runner()
        self._guard: Guard | None = None
        self._seen: list[Verified] = []

    def verify(self, where: str, subagent: str | None) -> Authority:
        token = read_token(where)
        guard = self._guard = self._guard or self._runner.run(self._start())
        try:
            grant = guard._verify(token)
        except Denied as error:
            if error.code != "wrong_provider":
                raise
            problem = (
                f"{error}: the hook needs its provider's credentials, not {self._agent.name}'s"
            )
            raise Denied(problem, code=error.code) from None
        self._seen.append(grant)
        guard._confirm(grant)
        self._runner.run(guard.load(token))
        agreed = guard._agreement(grant)
        return Authority(agreed.tools, agreed.skills, agreed.scope)

    def finish(self, used: Mapping[str, str], denial: str | None) -> None:
        if guard := self._guard:
            for grant_id, holder in {grant.id: grant.holder for grant in self._seen}.items():
                guard._note(grant_id, holder, list(used.items()), denial, observed=False)
        with self._runner:
            self._runner.run(self._agent.close())

    async def _start(self) -> Guard:
        await self._agent
        return await self._agent.guard()
