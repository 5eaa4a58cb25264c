"""Every name that a savepoint depends on. Change one, and users' savepoints no longer restore.

Flink names an operator after the PCollection that enters its stage, which is named after the label and the
tag of the step that made it. A saved timer holds a hash of its step's label. So the labels and tags of all
steps count, and some hold the names of classes that no longer exist.
"""

from typing import Final

# Labels. A step with two outputs has an outer label and an inner one.
PACK: Final = "Pack"
PACK_ELEMENTS: Final = "ParDo(PackElements)"
PACK_BATCHES: Final = "ParDo(_PackBatches)"
PACK_TEXTS: Final = "ParDo(_PackTexts)"
PACK_FOR_ANY_SHARD: Final = "ParDo(_PackForAnyShard)"
START: Final = "Start"
GREET: Final = "Greet"
GATHER: Final = "Gather"
JUDGE: Final = "Judge"
JUDGE_BY_LEDGER: Final = "ParDo(JudgeShard)"
JUDGE_BY_GATE: Final = "ParDo(Gate)"
JUDGE_BY_BUCKET_GATE: Final = "BucketGate"
JUDGE_TEXTS: Final = "ParDo(_JudgeTexts)"
JUDGE_LATENESS: Final = "ParDo(_JudgeLateness)"
JUDGE_VERSIONS: Final = "ParDo(JudgeVersions)"
SHED: Final = "Shed"
JUDGE_KEYS: Final = "JudgeKeys"
JUDGE_BUCKETS: Final = "JudgeBuckets"
GATHER_VERDICTS: Final = "GatherVerdicts"
SEEDS: Final = "Seeds"
MEASURE_SEEDS: Final = "Measure"
EACH_SHARD: Final = "EachShard"
GATHER_SIZES: Final = "GatherSizes"
TOTAL_SEEDS: Final = "Total"
GROUP_KEYS: Final = "GroupKeys"
UNPACK: Final = "Unpack {output}"  # the public name of an output, such as MATCHES
MATCHES: Final = "matches"
WINDOWED: Final = "{label} windowed"  # with a number after it from the second call on
STAMP: Final = "Stamp"
WINDOW: Final = "Window"
LEAVE_WINDOWS: Final = "Leave windows"
INSERT: Final = "Insert"
IN_YAML: Final = "Deduplicate"
PINNED_ID: Final = "dedup_transforms_{label_digest}"

# The tags of second outputs.
INVALID_TAG: Final = "invalid"
SIDE_TAG: Final = "side"

# A shard's state and timer family, then those of a key or a bucket, whose pages are spare bags.
HEADER_STATE: Final = "header"
LOG_STATE: Final = "marks"
WAITING_STATE: Final = "waiting"
SPARE_BAGS: Final = tuple(f"spare_{number}" for number in range(64))
LADDER_TIMERS: Final = "ladder"
CELL_STATE: Final = "cell"
DIRECTORY_STATE: Final = "directory"
RELEASE_TIMER: Final = "release"

# The tags of a shard's timers. A rung's is its number, and a probe's ends in one.
LOWEST_RUNG: Final = "0"
END: Final = "end"
SWEEP: Final = "sweep"
DOUBTED: Final = "doubted"
UNGREETED: Final = "ungreeted"
CLOCK_PROBE: Final = "clock"
STAMP_PROBE: Final = "stamp"
LINGER_UNTIL: Final = "linger until "
HOLD_UNTIL: Final = "hold until "
# That of the one timer of a key or a bucket.
RELEASE_TAG: Final = ""
