"""Everything that the flags say about a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from dedup_transforms.core.records.json_numbers import describe_numbers
from dedup_transforms.core.records.reading import KeyReader
from dedup_transforms.core.records.versions import VersionReader
from dedup_transforms.core.rules.rules import DEFAULT_SHARDS, KEEP_FIRST_VERDICTS, Rules, Verdict
from dedup_transforms.core.settings import describe_latest
from dedup_transforms.formats.blocks import Folders, ReadOptions
from dedup_transforms.formats.streams import STDIN
from dedup_transforms.similar.texts import DEFAULT_THRESHOLD, TextReader

INLINE: Final = "inline"


@dataclass(frozen=True)
class Timing:
    field: str
    unit: str | None
    format: str | None
    zone: str | None
    max_future: str | None
    has_lateness: bool = True


@dataclass(frozen=True)
class Job:
    inputs: Sequence[str]
    options: ReadOptions
    rules: Rules
    keys: KeyReader | TextReader
    timing: Timing | None
    required: Sequence[str]
    """The fields without which no record can be judged."""
    threshold: int = DEFAULT_THRESHOLD
    seen: Sequence[str] = ()
    folders: Mapping[str, Folders] = field(default_factory=dict)
    """For each file that was found in a folder, the columns that its path gives."""
    keeps_latest: bool = False
    order_by: VersionReader | None = None
    """Without it, a record's version is its time, or else its place in the input."""
    explain: bool = False
    output: str | None = None
    state: str | None = None
    runner: str = INLINE
    shards: int = DEFAULT_SHARDS
    beam_args: Sequence[str] = ()
    flags: Mapping[str, str] = field(default_factory=dict)
    """The flags that can change a result, which must stay the same until the run has finished."""

    @property
    def is_live(self) -> bool:
        return self.inputs[0] == STDIN

    @property
    def picks_winners(self) -> bool:
        """Whether the whole input is read before any record's output is known."""
        return self.keeps_latest and not self.is_live

    @property
    def has_horizon(self) -> bool:
        """Whether event times make records late, and let keys go."""
        return self.timing is not None and self.timing.has_lateness and not self.picks_winners

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        return tuple(Verdict) if self.keeps_latest else KEEP_FIRST_VERDICTS

    def describe(self) -> dict[str, str]:
        """The settings that give saved keys their meaning, in this run and all later ones."""
        timing, options = self.timing, self.options
        reading = {
            "time": timing and timing.field,
            "time-unit": timing and timing.unit,
            "time-format": timing and timing.format,
            "timezone": timing and timing.zone,
            "pattern": options.pattern,
            "encoding": options.encoding,
            "no-header": not options.header,
        }
        names = {**self.keys.describe(), **self.rules.describe(), **{n: repr(v) for n, v in reading.items()}}
        names |= {name.replace("_", "-"): value for name, value in describe_numbers(options).items()}
        flags = {"--similar" if name == "text" else f"--{name}": value for name, value in names.items()}
        if not self.keeps_latest:
            return flags
        latest = describe_latest(self.order_by)
        if self.order_by is None and timing is None:
            latest["order_by"] = "the place in the input"
        return {"--keep": latest.pop("keep"), "--order-by": latest.pop("order_by"), **flags, **latest}
