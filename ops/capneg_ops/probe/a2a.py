"""Survey an A2A endpoint over JSON-RPC, with or without `capneg a2a serve` in front of it.

A card is only another claim, so the endpoint must also answer a call that reads nothing.
"""

import asyncio
import contextlib
import json
import uuid
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Final, NamedTuple

from capneg import Grant
from capneg._readers import Origin, find_card, read_card
from capneg._upstream import (
    CARD_PATHS,
    METHOD_NOT_FOUND,
    ErrorAnswer,
    Message,
    Unusable,
    encode,
    fetch_json,
)
from capneg_ops.probe.endpoints import OwnEndpoint
from capneg_ops.probe.survey import Survey, is_server_error, item_of
from capneg_schemas.documents import ProbeCall

_POLL_SECONDS: Final = 0.5


class _Dialect(NamedTuple):
    version: str
    send: str
    get: str
    card: str
    message: Message
    part: Message


_CURRENT: Final = _Dialect(
    "1.0", "SendMessage", "GetTask", "GetExtendedAgentCard", {"role": "ROLE_USER"}, {}
)
_LEGACY: Final = _Dialect(
    "0.3",
    "message/send",
    "tasks/get",
    "agent/getAuthenticatedExtendedCard",
    {"role": "user", "kind": "message"},
    {"kind": "text"},
)


async def survey_a2a(survey: Survey, endpoint: OwnEndpoint, versions: list[str]) -> None:
    """`versions` are those that the descriptor states for this URL, if it does."""
    grant = await survey.negotiate([{"name": "a2a", "versions": versions}] if versions else None)
    agreed = grant.decision.agreed
    is_legacy = agreed and agreed.protocol and agreed.protocol.version.startswith("0.")
    features = agreed.features if agreed else ()
    extensions = [f.removeprefix("extension:") for f in features if f.startswith("extension:")]
    agent = _Agent(endpoint.under(grant), _LEGACY if is_legacy else _CURRENT, extensions)
    card = await agent.public_card()
    survey.compare_skills(_skills_on(card))
    if "extendedAgentCard" not in _read(card).get("features", ()):
        _note_unlisted(survey, grant)
    reply = await agent.ask(agent.dialect.get, {"id": str(uuid.uuid4())})
    if _member(reply, "error").get("code") == METHOD_NOT_FOUND:
        raise Unusable(f"it does not speak A2A {agent.dialect.version}")
    if not survey.skills.issuperset(survey.offer.skills):
        with _unless_absent():
            extended = await agent.ask(agent.dialect.card, {})
            survey.compare_skills(_skills_on(extended.get("result")))
        _note_unlisted(survey, grant)
    await survey.make_calls(grant, partial(agent.call, survey))


def _note_unlisted(survey: Survey, grant: Grant) -> None:
    for skill in survey.offer.skills:
        if skill in survey.skills:
            continue
        if grant.decision.allows(skill=skill):
            survey.fail(f"skill:{skill}", "is not on the agent's card")
        else:
            survey.doubt(f"skill:{skill}", "it is not granted to the prober")


class _Agent:
    def __init__(self, endpoint: OwnEndpoint, dialect: _Dialect, extensions: list[str]) -> None:
        self.dialect = dialect
        self._endpoint = endpoint
        self._headers = {"accept": "application/json", "a2a-version": dialect.version}
        if extensions:
            self._headers |= dict.fromkeys(
                ("a2a-extensions", "x-a2a-extensions"), ", ".join(extensions)
            )

    async def public_card(self) -> object:
        http = self._endpoint.http
        for base in dict.fromkeys((http.url.path.rstrip("/"), "")):
            for path in CARD_PATHS:
                with _unless_absent():
                    data = await fetch_json(http, http.url.copy_with(path=base + path))
                    if find_card(data):
                        return data
        raise Unusable("it shows no agent card")

    async def ask(self, method: str, params: Message) -> Message:
        """The reply, which may be an error."""
        http = self._endpoint.http
        headers = {**self._headers, **await self._endpoint.credentials(http, "POST")}
        body = encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        async with http.open("POST", headers, body) as response:
            is_refused = response.status in (401, 403, 429) or response.status >= 500
            async for reply in response.messages():
                if "error" in reply and is_refused:
                    raise response.refusal(reply)
                if ("result" in reply or "error" in reply) and not is_refused:
                    return reply
            if is_refused:
                raise response.refusal()
        raise ErrorAnswer(f"answered {method} with no JSON-RPC reply")

    async def call(self, survey: Survey, call: ProbeCall) -> None:
        parts = [self.dialect.part | {"text": call.message}]
        message = self.dialect.message | {"messageId": str(uuid.uuid4()), "parts": parts}
        reply = await self.ask(self.dialect.send, {"message": message})
        while _state_of(outcome := _outcome_of(reply)) in ("submitted", "working"):
            await asyncio.sleep(_POLL_SECONDS)
            reply = await self.ask(self.dialect.get, {"id": outcome.get("id")})
        if "error" in reply:
            words = str(_member(reply, "error").get("message"))
            if words.startswith("capneg: "):
                raise ErrorAnswer(words[:200], reply=reply)
            survey.fail(item_of(call), f"its probe message was refused: {words[:200]}")
        elif not ("parts" in outcome or _state_of(outcome) == "completed"):
            survey.fail(item_of(call), f"its probe task is {_state_of(outcome)[:40] or 'missing'}")
        else:
            # Not the task's history, which has the probe's own message.
            artifacts = _objects(outcome.get("artifacts"))
            holders = [outcome, _member(_member(outcome, "status"), "message"), *artifacts]
            parts = [part for each in holders for part in _objects(each.get("parts"))]
            survey.check_result(call, "\n".join(map(_text_of, parts)))


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    """Pass over a card that is not there. One that cannot be had just now may have any skill."""
    try:
        yield
    except ErrorAnswer as error:
        if is_server_error(error):
            raise


def _read(data: object) -> Mapping[str, Any]:
    card = find_card(data)
    return read_card(card, Origin("its card", quiet=True)) if card else {}


def _skills_on(data: object) -> set[str]:
    return set(_read(data).get("skills", ()))


def _outcome_of(reply: Message) -> Message:
    """The task or the message, in either version's shape."""
    result = _member(reply, "result")
    return _member(result, "task") or _member(result, "message") or result


def _state_of(task: Message) -> str:
    return str(_member(task, "status").get("state", "")).lower().removeprefix("task_state_")


def _text_of(part: Message) -> str:
    return str(part["text"]) if "text" in part else json.dumps(part.get("data"), ensure_ascii=False)


def _member(holder: Message, key: str) -> Message:
    return value if isinstance(value := holder.get(key), dict) else {}


def _objects(value: Any) -> list[Message]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
