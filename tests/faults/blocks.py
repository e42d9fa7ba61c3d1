"""Read NATS's own files: the blocks in which it keeps a stream's messages."""

import contextlib
import struct
from collections import defaultdict

_HEADER = struct.Struct("<IQQ")
"""Of a message: its size, its sequence and its time. The first two have flags in high bits."""


def diverged(folder):
    """The streams whose replicas hold different messages at one sequence, which is NATS's fault."""
    times = defaultdict(set)
    for block in folder.glob("data-*/jetstream/*/streams/*/msgs/*.blk"):
        with contextlib.suppress(FileNotFoundError):
            for _, sequence, time in _messages(block):
                times[block.parents[1].name, sequence].add(time)
    return sorted({stream for (stream, _), found in times.items() if len(found) > 1})


def size_through_first(block):
    """Its bytes up to the end of the first message that is not purged, by the index of NATS 2.9."""
    index = block.with_suffix(".idx")
    numbers = list(_varints(index.read_bytes()[2:])) if index.exists() else []
    first = numbers[2] if len(numbers) > 2 else 0
    return max((end for end, sequence, _ in _messages(block) if sequence <= first), default=0)


def _messages(block):
    data, end = block.read_bytes(), 0
    while end + _HEADER.size <= len(data):
        size, sequence, time = _HEADER.unpack_from(data, end)
        end += max(size % (1 << 31), _HEADER.size)
        if time and 0 < sequence < 1 << 62:
            yield end, sequence, time


def _varints(data):
    number = shift = 0
    for byte in data:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield number
            number = shift = 0
