"""Judging a segment of a file on a Beam runner, with one element for each shard.

The local runners hold the watermark back until the input ends, and others promise no order. So each record
brings its horizon, and a shard gets all its records at once. Its keys go in and its changes come out, so that
a long input can be judged a segment at a time, in bounded memory.
"""

import pickle
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import apache_beam as beam
import numpy as np
from apache_beam.options.pipeline_options import PipelineOptions

from dedup_transforms.beam.runtime.releases import runner_name
from dedup_transforms.core.rules.ledger import Ledger, Times, Verdicts, split_by_shard
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.rules.table import Rows
from dedup_transforms.files.job import Job
from dedup_transforms.formats.errors import FileError

_PACK_ROWS: Final = 32_768


def judge_in_order(ledger: Ledger, packs: Sequence[tuple[Rows, Times]], job: Job) -> list[Verdicts]:
    """Does what `ledger.judge(rows, horizons)` would for each pack, by one pipeline."""
    rows, horizons = (np.concatenate(parts) for parts in zip(*packs, strict=True))
    try:
        with tempfile.TemporaryDirectory() as name:
            verdicts = _judge(ledger, rows, horizons, job, Path(name).absolute())
    except MemoryError:
        raise
    except OSError as error:
        place = tempfile.gettempdir()
        raise FileError(f"the runner failed, with its temporary files in {place}: {error}") from error
    except Exception as error:
        advice = "check Beam's options, or give --runner inline"
        raise FileError(f"{job.runner} failed ({type(error).__name__}: {error}): {advice}") from error
    return np.split(verdicts, np.cumsum([len(own) for own, _ in packs])[:-1])


def _judge(ledger: Ledger, rows: Rows, horizons: Times, job: Job, folder: Path) -> Verdicts:
    verdicts = np.empty(len(rows), np.uint8)
    if not len(rows):
        return verdicts
    shards = job.shards if ledger.rules.max_keys is None else 1
    held: list[list[bytes]] = [[] for _ in range(shards)]
    for marks, _ in map(ledger.decode, ledger.parts()):
        for shard, at in split_by_shard(marks, shards):
            held[shard].append(ledger.encode(marks[at]))
    busy = dict(split_by_shard(rows, shards))
    for shard, at in busy.items():
        (folder / f"in-{shard}").write_bytes(pickle.dumps((held[shard], rows[at], horizons[at])))
    with beam.Pipeline(runner_name(job.runner), PipelineOptions(list(job.beam_args))) as pipeline:
        pipeline | beam.Create(list(busy)) | beam.Map(_judge_shard, folder, ledger.rules, ledger.floor)
    for shard, at in busy.items():
        verdicts[at], changes, floor, evicted = pickle.loads((folder / f"out-{shard}").read_bytes())
        ledger.apply(changes, floor)
        ledger.evicted += evicted
    ledger.forget(int(horizons[-1]))
    return verdicts


def _judge_shard(shard: int, folder: Path, rules: Rules, floor: int) -> None:
    """It keeps no state, so a runner may try it again."""
    held, rows, horizons = pickle.loads((folder / f"in-{shard}").read_bytes())
    ledger = new_ledger(rules)
    ledger.apply(held, floor)
    judged = [
        ledger.judge(rows[start : start + _PACK_ROWS], horizons[start : start + _PACK_ROWS])
        for start in range(0, len(rows), _PACK_ROWS)
    ]
    verdicts, changes = np.concatenate([one.verdicts for one in judged]), [one.changes for one in judged]
    (folder / f"out-{shard}").write_bytes(pickle.dumps((verdicts, changes, ledger.floor, ledger.evicted)))
