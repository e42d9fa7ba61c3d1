"""Wherever a subscription begins in relation to the task that it shows, each part comes once."""

import itertools
import json

import pytest

from capneg._gateway.a2a.resumption import resuming
from capneg._upstream import ExchangeFailed, result


class Replayed:
    """A relay to an agent that stores each part and then sends it. The first stream breaks off
    after `cut` parts. The subscription has those from `tapped`, and its task `shown` of them."""

    version = "1.0"

    def __init__(self, texts, cut, tapped, shown, *, begins_with_task):
        self._parts = [{"text": text} for text in texts]
        self._cut, self._tapped, self._stored = cut, tapped, shown
        self._begins_with_task = begins_with_task

    def _task(self, count):
        artifacts = [{"artifactId": "a", "parts": self._parts[:count]}] if count else []
        return {"id": "t", "status": {"state": "TASK_STATE_WORKING"}, "artifacts": artifacts}

    def _update(self, place):
        artifact = {"artifactId": "a", "parts": [self._parts[place]]}
        update = {"taskId": "t", "artifact": artifact, "append": place > 0}
        return result(0, {"artifactUpdate": update})

    async def reply(self, _body):
        return result(0, self._task(self._stored))

    async def replies(self, body, *, streams):
        assert streams
        if json.loads(body).get("method") != "SubscribeToTask":
            yield result(0, {"task": self._task(0)})
            for place in range(self._cut):
                yield self._update(place)
            raise ExchangeFailed("broke off")
        if self._begins_with_task:
            yield result(0, {"task": self._task(self._stored)})
        for place in range(self._tapped, len(self._parts)):
            self._stored = max(self._stored, place + 1)
            yield self._update(place)
        ended = {"taskId": "t", "status": {"state": "TASK_STATE_COMPLETED"}}
        yield result(0, {"statusUpdate": ended})


@pytest.mark.parametrize("begins_with_task", [True, False])
@pytest.mark.parametrize("texts", ["abcde", "aaaaa", "ababa", "abbba"])
async def test_no_part_is_lost_or_repeated(texts, begins_with_task):
    for places in itertools.combinations_with_replacement(range(len(texts) + 1), 3):
        relay = Replayed(texts, *places, begins_with_task=begins_with_task)
        results = [reply["result"] async for reply in resuming(relay, b"{}")]
        updates = [each["artifactUpdate"] for each in results if "artifactUpdate" in each]
        received = "".join(part["text"] for each in updates for part in each["artifact"]["parts"])
        assert received == texts, places
        assert [each["append"] for each in updates] == [False] + [True] * (len(updates) - 1)
