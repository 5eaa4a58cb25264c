"""Judging a segment of a file on a Beam runner, with one element for each shard.

The local runners hold the watermark back until the input ends, and others promise no order. So each record
brings its horizon, and a shard gets all its records at once. Its keys go in and come out, so that a long
input can be judged a segment at a time, in bounded memory.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import apache_beam as beam
import numpy as np
from apache_beam.options.pipeline_options import PipelineOptions
from numpy.typing import NDArray

from dedup_transforms.beam.runtime.releases import runner_name
from dedup_transforms.core.rules.first import FirstLedger
from dedup_transforms.core.rules.ledger import Verdicts, rows_to_bytes, split_by_shard
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.rules.table import Rows

_PACK_ROWS: Final = 32_768


def judge_in_order(
    ledger: FirstLedger,
    packs: Sequence[tuple[Rows, NDArray[np.int64]]],
    shards: int,
    runner: str,
    beam_args: Sequence[str],
    scratch: str,
) -> tuple[FirstLedger, list[Verdicts]]:
    """Gives what `ledger.judge(rows, horizons)` would for each pack, by one pipeline, and the new ledger.

    The workers must be able to reach the folder `scratch`.
    """
    sizes = [len(rows) for rows, _ in packs]
    if not sum(sizes):
        return ledger, [np.empty(0, np.uint8) for _ in packs]
    rules = ledger.rules
    shards = shards if rules.max_keys is None else 1
    rows, horizons = (np.concatenate(parts) for parts in zip(*packs, strict=True))
    earlier = ledger.rows()
    held = {shard: earlier[chosen] for shard, chosen in split_by_shard(earlier, shards)}
    busy = dict(split_by_shard(rows, shards))

    verdicts = np.empty(len(rows), np.uint8)
    floor, evicted = ledger.floor, ledger.evicted
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name).absolute()
        for shard, at in busy.items():
            np.savez(
                folder / f"in-{shard}", held=held.get(shard, rows[:0]), rows=rows[at], horizons=horizons[at]
            )
        with beam.Pipeline(runner_name(runner), PipelineOptions(list(beam_args))) as pipeline:
            pipeline | beam.Create(list(busy)) | beam.Map(_judge_shard, folder, rules, ledger.floor)
        for shard, at in busy.items():
            with np.load(folder / f"out-{shard}.npz") as out:
                verdicts[at], held[shard] = out["verdicts"], out["held"]
                floor, evicted = max(floor, int(out["floor"])), evicted + int(out["evicted"])

    after = _ledger(rules, floor, np.concatenate(list(held.values())))
    after.evicted = evicted
    after.forget(int(horizons[-1]))
    return after, np.split(verdicts, np.cumsum(sizes)[:-1])


def _ledger(rules: Rules, floor: int, rows: Rows) -> FirstLedger:
    ledger = FirstLedger(rules)
    ledger.apply([rows_to_bytes(rows)], floor)
    return ledger


def _judge_shard(shard: int, folder: Path, rules: Rules, floor: int) -> None:
    """It keeps no state, so a runner may try it again."""
    with np.load(folder / f"in-{shard}.npz") as given:
        ledger, rows, horizons = _ledger(rules, floor, given["held"]), given["rows"], given["horizons"]
    verdicts = [
        ledger.judge(rows[start : start + _PACK_ROWS], horizons[start : start + _PACK_ROWS]).verdicts
        for start in range(0, len(rows), _PACK_ROWS)
    ]
    np.savez(
        folder / f"out-{shard}",
        verdicts=np.concatenate(verdicts),
        held=ledger.rows(),
        floor=ledger.floor,
        evicted=ledger.evicted,
    )
