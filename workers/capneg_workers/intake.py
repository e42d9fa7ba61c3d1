"""Sort messages into lanes that share no slot and no queue, and shed what does not fit.

All of it goes by the subject, before any signature is checked: NATS lets an agent publish only
under its own name, and a message whose type differs from its subject is refused unserved.
"""

from functools import partial
from itertools import chain
from typing import Final

from nats.aio.msg import Msg

from capneg._tasks import end
from capneg_schemas import subjects
from capneg_schemas.headers import AFTER, MAX_TRACE_STATE, TRACE_PARENT, TRACE_STATE
from capneg_schemas.replies import Failed
from capneg_schemas.signing import body_of
from capneg_workers.admission import patience_of
from capneg_workers.arrivals import Arrival, unbundled
from capneg_workers.dispatcher import Dispatcher
from capneg_workers.labels import LANES
from capneg_workers.lane import Lane
from capneg_workers.limiter import Limiter
from capneg_workers.refusals import OVERLOADED
from capneg_workers.telemetry import Telemetry

APART: Final = {"revocations": ("revoke",), "guards": ("confirm", "list_keys", "load")}
"""Each has a connection of its own, as a flood delays all that is behind it on one."""

_KINDS_APART: Final = frozenset(chain.from_iterable(APART.values()))
_HEEDED: Final[tuple[str, ...]] = (AFTER, TRACE_PARENT, TRACE_STATE)
_NEGOTIATION: Final = "negotiation"
_REVOCATION: Final = "revocation"
_LANE_OF: Final = {
    **dict.fromkeys(APART["revocations"], _REVOCATION),
    **dict.fromkeys(APART["guards"], "guard"),
    **dict.fromkeys(("advertise", "heartbeat", "withdraw"), "provider"),
    **dict.fromkeys(("answer", "approve", "refuse"), "provider"),
    **dict.fromkeys(("follow", "report", "give_up"), "background"),
}
_PLACE_BYTES: Final = 64 << 10
_LIGHT_BYTES: Final = _PLACE_BYTES // 8
_REVOCATIONS_BYTES: Final = 32 << 20
_REVOCATION_BYTES: Final = 1 << 10


class Intake:
    def __init__(
        self,
        dispatcher: Dispatcher,
        limiter: Limiter,
        telemetry: Telemetry,
        concurrency: int,
        backlog: int,
    ) -> None:
        self._dispatcher = dispatcher
        self._replier = dispatcher.replier
        self._limiter = limiter
        self._telemetry = telemetry
        self._lanes = {
            name: Lane(
                partial(self._serve, name),
                concurrency,
                backlog * _PLACE_BYTES,
                _PLACE_BYTES if name == _NEGOTIATION else _LIGHT_BYTES,
            )
            for name in LANES
        }
        # Whatever the backlog, and however late.
        self._lanes[_REVOCATION] = Lane(
            dispatcher.dispatch, concurrency, _REVOCATIONS_BYTES, _REVOCATION_BYTES
        )

    def accept(self, message: Msg, *, apart: bool = False) -> None:
        """`apart` says which connection it came by. The general one gets a copy of those too."""
        agent, kind = subjects.sender(message.subject) or ("", "")
        if kind in _KINDS_APART and not apart:
            return
        if not agent or (message.reply and not subjects.is_in_inbox(agent, message.reply)):
            self._telemetry.count_bad_message("bad_subject")
            return
        frame, given = message.data, message.headers
        # No queue counts their size.
        headers = (
            {n: given[n][: MAX_TRACE_STATE + 1] for n in _HEEDED if n in given} if given else {}
        )
        whole = Arrival(agent, kind, message.reply, frame, body_of(frame), headers)
        if not self._replier.take_on(whole):
            return
        for arrival in unbundled(whole) if kind == "bundle" else (whole,):
            self._sort(arrival)

    def _sort(self, arrival: Arrival) -> None:
        name = _LANE_OF.get(arrival.kind, _NEGOTIATION)
        if name == _NEGOTIATION and self._is_past_its_limit(arrival):
            return
        for refused in self._lanes[name].add(arrival):
            self._telemetry.count_shed(name, "queue_full")
            self._turn_away(name, refused, OVERLOADED)

    def _is_past_its_limit(self, arrival: Arrival) -> bool:
        if refusal := self._limiter.known_refusal(arrival.agent):
            self._turn_away(_NEGOTIATION, arrival, refusal)
        return refusal is not None

    def _turn_away(self, lane: str, arrival: Arrival, refusal: Failed) -> None:
        self._lanes[lane].shares.note_refusal(arrival.agent)
        self._replier.turn_away(arrival, refusal)

    async def finish(self) -> None:
        for lane in self._lanes.values():
            await lane.finish()

    async def abandon(self) -> None:
        await end(*(task for lane in self._lanes.values() for task in lane.abandon()))

    async def _serve(self, lane: str, arrival: Arrival, waited: float) -> None:
        if waited and waited > patience_of(arrival.body):
            self._telemetry.count_shed(lane, "deadline")
            self._replier.settle(arrival, None)
        elif not (waited and lane == _NEGOTIATION and self._is_past_its_limit(arrival)):
            await self._dispatcher.dispatch(arrival, waited)
