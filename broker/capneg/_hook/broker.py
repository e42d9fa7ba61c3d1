"""A grant as the authority, confirmed with the broker for each call and reported to its audit."""

import asyncio
from collections.abc import Mapping

from capneg._client import GrantVerifier, VerifiedGrant, connect, verifier_of
from capneg._hook.authority import Authority
from capneg._hook.call import ToolCall
from capneg._hook.saved_keys import read_token
from capneg_schemas.calls import Dues
from capneg_schemas.errors import Denied


class Broker:
    """It drives a guard's steps itself, so that the audit gets the hook's verdict on the call."""

    suffix = ".grant"

    def __init__(self, creds: str, key: str | None, seconds: float, call: ToolCall) -> None:
        self._context = {"tool": call.tool, "cwd": call.cwd or ""}
        self._agent = connect(creds, key=key, timeout=seconds)
        self._runner = asyncio.Runner()
        self._verifier: GrantVerifier | None = None
        self._seen: dict[str, VerifiedGrant] = {}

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
        self._seen[where] = grant
        verifier.confirm(grant)
        self._runner.run(verifier.load(grant))
        return Authority.of(verifier.agreement(grant))._replace(is_delegated=bool(grant.ancestors))

    def settle(self, tool: str, arguments: object, owed: Mapping[str, Dues]) -> bool:
        """The operator confirms, and not the session's user: the rule may be the policy's."""
        verifier = self._verifier or self._runner.run(self._start())
        debts = [(self._seen[where], dues) for where, dues in owed.items()]
        if len(debts) == 2:
            session, subagent = debts
            if _covers(*subagent, *session):
                debts = [subagent]
            elif _covers(*session, *subagent):
                debts = [session]
            else:
                problem = (
                    "this call is under a budget or a confirmation in both the session's grant "
                    "and the subagent's, which cannot be settled together; delegate the "
                    "subagent's grant from the session's current one"
                )
                raise Denied(problem, code="unenforceable")
        ((grant, dues),) = debts
        self._runner.run(verifier.settle(grant.id, tool, arguments, dues, context=self._context))
        for grant in self._seen.values():
            verifier.confirm(grant)
        return False

    def finish(self, used: list[tuple[str, str]], denial: str | None) -> None:
        if verifier := self._verifier:
            for grant in {each.id: each for each in self._seen.values()}.values():
                verifier.record(grant.id, grant.holder, used, denial)
        with self._runner:
            self._runner.run(self._agent.close())

    async def _start(self) -> GrantVerifier:
        await self._agent
        return verifier_of(await self._agent.guard())


def _covers(grant: VerifiedGrant, dues: Dues, other: VerifiedGrant, others: Dues) -> bool:
    """Whether settling a call under the grant pays all that it owes under the other."""
    if other.id in (grant.id, *grant.ancestors):
        return True
    return dues.needs_confirmation >= others.needs_confirmation and all(
        each.per and any(own.meter == each.meter and own.most <= each.most for own in dues.budgets)
        for each in others.budgets
    )
