"""A grant as the authority, confirmed with the broker for each call and reported to its audit."""

import asyncio
from collections.abc import Mapping

from capneg._client import GrantVerifier, VerifiedGrant, connect, verifier_of
from capneg._hook.authority import Authority
from capneg._hook.saved_keys import read_token
from capneg_schemas.errors import Denied


class Broker:
    """It drives a guard's steps itself, so that the audit gets the hook's verdict on the call."""

    suffix = ".grant"

    def __init__(self, creds: str, key: str | None, seconds: float) -> None:
        self._agent = connect(creds, key=key, timeout=seconds)
        self._runner = asyncio.Runner()
        self._verifier: GrantVerifier | None = None
        self._seen: list[VerifiedGrant] = []

    def verify(self, where: str, subagent: str | None) -> Authority:
        token = read_token(where)
        verifier = self._verifier = self._verifier or self._runner.run(self._start())
        try:
            grant = verifier.verify(token)
        except Denied as error:
            if error.code != "wrong_provider":
                raise
            problem = (
                f"{error}: the hook needs its provider's credentials, not {self._agent.name}'s"
            )
            raise Denied(problem, code=error.code) from None
        self._seen.append(grant)
        verifier.confirm(grant)
        self._runner.run(verifier.load(grant))
        agreed = verifier.agreement(grant)
        return Authority(agreed.tools, agreed.skills, agreed.scope)

    def finish(self, used: Mapping[str, str], denial: str | None) -> None:
        if verifier := self._verifier:
            for grant_id, holder in {grant.id: grant.holder for grant in self._seen}.items():
                verifier.record(grant_id, holder, list(used.items()), denial)
        with self._runner:
            self._runner.run(self._agent.close())

    async def _start(self) -> GrantVerifier:
        await self._agent
        return verifier_of(await self._agent.guard())
