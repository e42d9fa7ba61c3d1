"""Store the calls that a guard reports."""

from dataclasses import dataclass

from capneg_schemas.encoding import digest, encode
from capneg_schemas.records import CallBatch
from capneg_schemas.wire import Done, Report
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import CALL_SUBJECT
from capneg_workers.telemetry.metrics import Metrics


@dataclass(frozen=True)
class CallHandler:
    store: Store
    metrics: Metrics

    async def report(self, message: Report, frame: bytes) -> Done:
        data = encode(CallBatch(message.agent, frame.decode()))
        self.store.bus.check_size(data, "the report")
        once = digest(encode([message.agent, message.key]))
        ack = await self.store.append(f"{CALL_SUBJECT}.{message.agent}", data, once)
        if not ack.duplicate:
            self.metrics.count_calls(message)
        return Done()
