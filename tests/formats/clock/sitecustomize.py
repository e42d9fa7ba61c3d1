"""On `PYTHONPATH`, this moves a process's calendar by `CLOCK_SHIFT` seconds."""

import os
import time

_shift, _real = int(os.environ["CLOCK_SHIFT"]) * 10**9, time.time_ns
time.time_ns = lambda: _real() + _shift
time.time = lambda: time.time_ns() / 1e9
