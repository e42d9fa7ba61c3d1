"""The time, as messages and records state it."""

import time


def now_millis() -> int:
    return time.time_ns() // 1_000_000
