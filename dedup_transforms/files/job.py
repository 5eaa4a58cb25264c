"""Everything that the flags say about a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

from dedup_transforms.core.records.expression import Expression, names_read
from dedup_transforms.core.records.keys import CONTENT, KEY_ENCODING_VERSION
from dedup_transforms.core.records.older import Edition
from dedup_transforms.core.rules.rules import CONFLICTS, Rules
from dedup_transforms.core.settings import Settings, describe_latest
from dedup_transforms.files.tally import DELETED, OUTPUTS
from dedup_transforms.formats.blocks import Folders, ReadOptions
from dedup_transforms.formats.streams import STDIN
from dedup_transforms.similar.texts import TextReader

INLINE: Final = "inline"
LOSSES: Final = ("late", "invalid", "conflicts")
"""The outputs whose records no other output stands for."""
_READING_FLAGS: Final = ("--time", "--time-unit", "--time-format", "--timezone", "--pattern")


@dataclass(frozen=True)
class Job:
    inputs: Sequence[str]
    seen: Sequence[str]
    folders: Mapping[str, Folders]
    """For each file that was found in a folder, the columns that its path gives."""
    options: ReadOptions
    settings: Settings
    texts: TextReader | None
    """With --similar, in place of the settings' keys."""
    threshold: int
    delete_when: Expression | None
    explain: bool
    output: str | None
    discard: Sequence[str]
    state: str | None
    runner: str
    shards: int
    beam_args: Sequence[str]
    flags: Mapping[str, str]
    """The flags that can change a result, which must stay the same until the run has finished."""

    @property
    def rules(self) -> Rules:
        return self.settings.rules

    @property
    def is_live(self) -> bool:
        return self.inputs[0] == STDIN

    @property
    def is_by_content(self) -> bool:
        return self.settings.keys is not None and self.settings.keys.key is CONTENT

    @property
    def has_times(self) -> bool:
        return self.settings.times.event_time is not None

    @property
    def picks_winners(self) -> bool:
        """Whether the whole input is read before any record's output is known."""
        return self.settings.keeps_latest and not self.is_live

    @property
    def has_horizon(self) -> bool:
        """Whether event times make records late, and let keys go."""
        return self.settings.lateness is not None and not self.picks_winners

    @property
    def verdicts(self) -> list[int]:
        return [*self.rules.verdicts, *[DELETED] * bool(self.delete_when)]

    @property
    def outputs(self) -> list[int]:
        """The verdicts that a record can get."""
        return [verdict for verdict in self.verdicts if verdict != CONFLICTS or self.rules.compares]

    @property
    def unkept(self) -> list[int]:
        """The verdicts of records that would vanish."""
        return [] if self.output else [OUTPUTS.index(name) for name in LOSSES if name not in self.discard]

    @property
    def sparse_fields(self) -> list[str]:
        """Those that a valid record may lack, so that only their absence from all shows a misspelling."""
        return names_read(*self.settings.selected.get("compare", ()), self.delete_when)

    def continuing(self, stored: Mapping[str, str]) -> "Job":
        """This job, reading records as the state with that description has them. Raises ValueError."""
        settings = self.settings.continuing(stored, self.describe())
        options = replace(self.options, splits_doubts=settings.edition is not Edition.CURRENT)
        return replace(self, settings=settings, options=options)

    def describe(self) -> dict[str, str]:
        """The settings that give saved keys their meaning, in this run and all later ones."""
        settings, keys = self.settings, self.texts or self.settings.keys
        assert keys is not None
        names = {**keys.describe(), **self.rules.describe(), "encoding": repr(self.options.encoding)}
        names["no-header"] = repr(not self.options.header)
        if self.options.quotes is False:
            names["no-quotes"] = "True"
        flags = {"--similar" if name == "text" else f"--{name}": value for name, value in names.items()}
        flags |= {flag: self.flags.get(flag, "None") for flag in _READING_FLAGS}
        if settings.keeps_latest:
            latest = describe_latest(settings.order_by)
            if settings.is_by_place:
                latest["order_by"] = "the place in the input"
            flags = {"--keep": latest.pop("keep"), "--order-by": latest.pop("order_by"), **flags, **latest}
        return flags | settings.describe_reading() | {"key encoding": str(KEY_ENCODING_VERSION)}
