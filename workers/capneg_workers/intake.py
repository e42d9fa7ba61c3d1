"""Sort messages into lanes that share no slot and no queue, and shed what does not fit.

All of it goes by the subject, before any signature is checked: NATS lets an agent publish only
under its own name, and a message whose type differs from its subject is refused unserved.
"""

from functools import partial
from typing import Final

from nats.aio.msg import Msg

from capneg._tasks import end
from capneg_schemas import subjects
from capneg_workers.admission import patience_of
from capneg_workers.dispatcher import Dispatcher
from capneg_workers.labels import LANES
from capneg_workers.lane import Lane
from capneg_workers.telemetry import Telemetry

_NEGOTIATION: Final = "negotiation"
_REVOCATION: Final = "revocation"
_LANE_OF: Final = {
    "revoke": _REVOCATION,
    **dict.fromkeys(("confirm", "list_keys", "load"), "guard"),
    **dict.fromkeys(("advertise", "heartbeat", "withdraw"), "provider"),
    **dict.fromkeys(("answer", "approve", "refuse"), "provider"),
    **dict.fromkeys(("follow", "report", "give_up"), "background"),
}
_PLACE_BYTES: Final = 64 << 10
_LIGHT_BYTES: Final = _PLACE_BYTES // 8
_REVOCATIONS_BYTES: Final = 32 << 20
_REVOCATION_BYTES: Final = 2 << 10


class Intake:
    def __init__(
        self, dispatcher: Dispatcher, telemetry: Telemetry, concurrency: int, backlog: int
    ) -> None:
        self._dispatcher = dispatcher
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
        self._lanes[_REVOCATION] = Lane(
            dispatcher.dispatch, concurrency, _REVOCATIONS_BYTES, _REVOCATION_BYTES
        )

    async def accept(self, message: Msg) -> None:
        """nats-py runs a subscription's callbacks one after another, so this waits for no work."""
        agent, kind = subjects.sender(message.subject) or ("", "")
        name = _LANE_OF.get(kind, _NEGOTIATION)
        lane = self._lanes[name]
        lane.add(agent, message)
        if name == _REVOCATION:
            # The one exception: rather than refuse a revocation, stop taking anything.
            await lane.wait_for_room()
            return
        for refused in lane.shed(agent):
            self._telemetry.count_shed(name, "queue_full")
            await self._dispatcher.turn_away(refused)

    async def finish(self) -> None:
        for lane in self._lanes.values():
            await lane.finish()

    async def abandon(self) -> None:
        await end(*(task for lane in self._lanes.values() for task in lane.abandon()))

    async def _serve(self, lane: str, message: Msg, waited: float) -> None:
        if waited and waited > patience_of(message.data):
            self._telemetry.count_shed(lane, "deadline")
        else:
            await self._dispatcher.dispatch(message, waited)
