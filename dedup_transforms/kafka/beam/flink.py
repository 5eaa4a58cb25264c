"""What a job that reads with `ReadKafka` needs of Flink: some options, and keys that fall evenly."""

from itertools import count
from typing import Any, Final

import mmh3
from apache_beam.coders import VarIntCoder
from apache_beam.options.pipeline_options import FlinkRunnerOptions, PipelineOptions, PortableOptions

_MOST_PROCESSES: Final = 8


class _JobServerOptions(PipelineOptions):
    """Python otherwise learns of these only from the job server. Beam passes their values on as text."""

    @classmethod
    def _add_argparse_args(cls, parser: Any) -> None:
        for name in (
            "finish_bundle_before_checkpointing",
            "unaligned_checkpoint_enabled",
            "operator_chaining",
            "allow_non_restored_state",
        ):
            parser.add_argument(f"--{name}", nargs="?", const="true")
        for name in ("checkpointing_interval", "checkpointing_mode"):
            parser.add_argument(f"--{name}")


class Flink:
    """Making one sets the options that every reader needs."""

    def __init__(self, options: PipelineOptions) -> None:
        self._options, runner = options.view_as(_JobServerOptions), options.view_as(FlinkRunnerOptions)
        self.parallelism: int = max(runner.parallelism, 1)  # -1 leaves it to Flink
        by_default = max(1 << (self.parallelism * 3 // 2 - 1).bit_length(), 128)
        self._key_groups: int = runner.max_parallelism if runner.max_parallelism > 0 else by_default
        if self.parallelism > self._key_groups:
            raise ValueError(f"--parallelism can't be above --max_parallelism, {self._key_groups}")
        if _is_on(self._options.allow_non_restored_state):
            raise ValueError("leave out --allow_non_restored_state: it could start a second ReadKafka")
        self._options.checkpointing_interval = self._options.checkpointing_interval or "10000"
        if self.parallelism == 1:
            # Flink gives a chained Impulse another id, and a savepoint could then not be scaled.
            self._options.operator_chaining = "false"
        # By default all the slots of a TaskManager share one Python process, and so one core.
        if (portable := options.view_as(PortableOptions)).sdk_worker_parallelism == 1:  # a flag's is text
            portable.sdk_worker_parallelism = min(self.parallelism, _MOST_PROCESSES)

    def checkpoint_between_batches(self) -> None:
        options = self._options
        if _is_on(options.unaligned_checkpoint_enabled) or options.checkpointing_mode == "AT_LEAST_ONCE":
            raise ValueError(
                "a checkpoint must fall between ReadKafka's batches: leave out --unaligned_checkpoint_enabled"
                " and --checkpointing_mode"
            )
        options.finish_bundle_before_checkpointing = "true"

    def spread_keys(self, wanted: int) -> tuple[int, ...]:
        """The first is 0, and each further one falls on the next subtask."""
        keys, first, candidates = list[int](), self._subtask_of(0), count()
        for number in range(wanted):
            subtask = (first + number) % self.parallelism
            keys.append(next(key for key in candidates if self._subtask_of(key) == subtask))
        return tuple(keys)

    def _subtask_of(self, key: int) -> int:
        """Beam hashes the key's encoding, and Flink hashes that again, into one of its key groups."""
        code = mmh3.hash_bytes(VarIntCoder().encode(key))[:4]
        return abs(mmh3.hash(code)) % self._key_groups * self.parallelism // self._key_groups


def _is_on(option: object) -> bool:
    return str(option).lower() == "true"
