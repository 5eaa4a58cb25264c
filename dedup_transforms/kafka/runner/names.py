"""The labels, tags and state ids that a savepoint of `ReadKafka` depends on. See also core/shard/names.py."""

from typing import Final

START: Final = "Start"
COORDINATE: Final = "Read"
BATCHES: Final = "Batches"
READ: Final = "Read in parallel"
GATHER_SHARES: Final = "Gather shares"
SEQUENCE: Final = "Sequence"
TO_COMMITTER: Final = "To desk"
GATHER_BATCHES: Final = "Gather at desk"
COMMIT: Final = "Settle"

RECORDS: Final = "records"
TICKS: Final = "ticks"
SHARES: Final = "shares"
PACKS: Final = "packs"
PENDING: Final = "parcels"
SETTLED: Final = "settled"

ATTEMPT_STATE: Final = "attempt"
COMMITTER_STATE: Final = "desk"
END_TIMER: Final = "end"
