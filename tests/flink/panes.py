"""The sums that program.py writes for each window, and a model of them."""

import json
from collections import Counter

from tests.flink.steps import as_time_passes


class Panes:
    def __init__(self, folder):
        self._path = folder / "panes.jsonl"
        self._path.touch()
        self.flag = f"--panes={self._path}"

    def fired(self):
        """Each firing's kind, window and total. Events with no amount only move time, and are left out."""
        panes = map(json.loads, self._path.read_text().split("\n")[:-1])
        return sorted(pane for pane in panes if pane[3])

    def wait_and_check(self, job, traffic):
        """For events that are more than a session's gap old."""
        expected = panes_of(traffic)
        as_time_passes(job, traffic, "the windows closed", lambda: len(self.fired()) >= len(expected))
        assert self.fired() == expected


def panes_of(traffic):
    """From the unique records that have come out."""
    unique = {sent.value for output, _, sent in traffic.received() if output == "unique"}
    sums, sessions = Counter(), []
    for time, amount in sorted((each["created_at"], each["amount"]) for each in map(json.loads, unique)):
        sums["fixed", time // 20_000 * 20_000] += amount
        sums["sliding", time // 10_000 * 10_000] += amount
        sums["sliding", time // 10_000 * 10_000 - 10_000] += amount
        start, _, total = sessions.pop()[1:] if sessions and time < sessions[-1][2] else (time, 0, 0)
        sessions.append(["sessions", start, time + 15_000, total + amount])
    panes = [*sessions, *([kind, start, start + 20_000, total] for (kind, start), total in sums.items())]
    return sorted(pane for pane in panes if pane[3])
