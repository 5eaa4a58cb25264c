"""The wall clock, in microseconds. It is kept out of `core`, which is always told the time."""

import time


def wall_clock() -> int:
    return time.time_ns() // 1000
