"""The `parse` functions that benchmarks/lanes.py gives its jobs."""

import itertools
import json
import logging
import os
import time
from typing import Any

TALLY = "a thousand records were parsed by process"
_parsed = itertools.count(1)


def waiting(record: Any) -> Any:
    """Stands for work that more cores would speed up, on a machine that has no more."""
    time.sleep(0.0005)
    return json.loads(record.value)


def tallying(record: Any) -> Any:
    """Flink's metrics are by subtask, and Beam may give two subtasks one process, so this goes to the log."""
    if next(_parsed) % 1000 == 0:
        logging.warning("%s %d", TALLY, os.getpid())
    return json.loads(record.value)
