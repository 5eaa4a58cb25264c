"""All that records are judged by: how their keys and times are read, and the rules."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from typing import Any

from dedup_transforms.core.errors import BadRecord, SettingError, SettingTypeError, brief
from dedup_transforms.core.micros import DurationLike, show_duration, show_time
from dedup_transforms.core.records.fields import Field, get_field
from dedup_transforms.core.records.json_numbers import describe_numbers
from dedup_transforms.core.records.keys import CONTENT, KEY_ENCODING_VERSION
from dedup_transforms.core.records.reading import (
    EventTimeReader,
    Function,
    KeyReader,
    Selector,
    check_function,
)
from dedup_transforms.core.records.times import TimeReader, read_seen_since
from dedup_transforms.core.records.versions import VERSION_FORMAT, OrderBy, VersionReader
from dedup_transforms.core.rules.latest import LATEST_FORMAT
from dedup_transforms.core.rules.rules import KEEP_FIRST_VERDICTS, Rules, Verdict


@dataclass(frozen=True)
class Settings:
    """By default there are no keys, and a record's time is its timestamp."""

    keys: KeyReader | None = None
    times: EventTimeReader = field(default_factory=lambda: EventTimeReader(None, TimeReader(), None))
    parse: Function | None = None
    rules: Rules = field(default_factory=Rules)
    key_version: str | int | None = None
    keeps_latest: bool = False
    order_by: VersionReader | None = None
    """Without it, a record's version is its event time."""

    def __post_init__(self) -> None:
        check_function(self.parse, "parse", "json.loads")
        check_keeping(self.keeps_latest, self.order_by, self.rules)

    @classmethod
    def of(
        cls,
        key: Selector,
        event_time: Field | Function | None = None,
        allowed_lateness: DurationLike | None = None,
        *,
        parse: Function | None = None,
        time_unit: str | None = None,
        time_format: str | None = None,
        timezone: str | tzinfo | None = None,
        max_future: DurationLike | None = "1h",
        key_version: str | int | None = None,
        ignore: Field | Sequence[Field] | None = None,
        lifetime: DurationLike | None = None,
        expiry: str = "fixed",
        max_keys: int | None = None,
        compare: Selector | None = None,
        keeps_latest: bool = False,
        order_by: OrderBy | None = None,
    ) -> "Settings":
        """The arguments are those of `DeduplicateEvents` and `KeepLatest`."""
        keys = KeyReader(key, compare, ignore)
        times = EventTimeReader(event_time, TimeReader(time_unit, time_format, timezone), max_future)
        rules = Rules.from_settings(allowed_lateness, lifetime, expiry, max_keys, compare is not None)
        if not isinstance(key_version, str | int | None):
            raise SettingTypeError(
                "$key_version must be text or a whole number, not $value", value=brief(key_version)
            )
        versions = None if order_by is None else VersionReader(order_by)
        rules = replace(rules, keeps_latest=keeps_latest)
        return cls(keys, times, parse, rules, key_version, keeps_latest, versions)

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        """Those that a record can get."""
        return tuple(Verdict) if self.keeps_latest else KEEP_FIRST_VERDICTS

    def by_time(self) -> "Settings":
        """Under which a record's identity is its key and its exact time."""
        if self.times.event_time is None:
            raise SettingError('$layout="by_time" tells records apart by their own time: give $event_time')
        if self.rules.lifetime is not None:
            raise SettingError(
                'with $layout="by_time" a key may come out again at any other time, so $lifetime has no'
                " meaning: leave one of the two out"
            )
        return replace(self, rules=self.rules.by_time())

    def read_seen_since(self, since: object, now: int) -> int | None:
        """Refuses a value that would be another time in a record: one too early lets retries through."""
        if (time := read_seen_since(since)) is None:
            return None
        with suppress(BadRecord):
            if (in_a_record := deepcopy(self.times.times).read(since)) != time:  # a reader notes its doubts
                raise SettingError(
                    "$seen_since could be $plain or, as records' times are read, $other: give one of those",
                    plain=show_time(time),
                    other=show_time(in_a_record),
                )
        if not self.times.is_plausible(time, now):
            raise SettingError(
                "$seen_since is more than $max_future ahead of the clock, so every record would be late"
            )
        return time

    def key_of(self, element: Any) -> Any:
        """An element's key as its user knows it, to explain a match. None for `CONTENT`."""
        if self.keys is None or self.keys.key is CONTENT:
            return None
        try:
            record = element if self.parse is None else self.parse(element)
            if not isinstance(self.keys.key, tuple):
                return self.keys.key(record)
            parts = [get_field(record, name) for name in self.keys.key]
        except Exception:  # a function that fails only the second time must not stop the job
            return None
        return parts[0] if len(parts) == 1 else parts

    def describe(self) -> dict[str, str]:
        """The settings that give stored marks their meaning."""
        return {
            **(describe_latest(self.order_by) if self.keeps_latest else {}),
            **(self.keys.describe() if self.keys else {}),
            **self.times.describe(),
            **self.rules.describe(),
            **describe_numbers(self.parse),
            "key_version": str(self.key_version),
            "the key encoding": str(KEY_ENCODING_VERSION),
        }


def check_keeping(keeps_latest: bool, order_by: VersionReader | None, rules: Rules) -> None:
    if order_by is not None and not keeps_latest:
        raise SettingError("$order_by says which record is the latest: give $keep latest too")
    if keeps_latest and (rules.lifetime is not None or rules.max_keys is not None):
        setting = "$lifetime" if rules.lifetime is not None else "$max_keys"
        raise SettingError(f"{setting} applies only where the first record is kept, not with $keep latest")


def describe_latest(order_by: VersionReader | None) -> dict[str, str]:
    by_time = {"order_by": "the event time", "version_format": str(VERSION_FORMAT)}
    versions = order_by.describe() if order_by else by_time
    return {"keep": "latest", **versions, "the format of latest versions": str(LATEST_FORMAT)}


def cap_warning(rules: Rules, cap: str = "max_keys") -> str | None:
    """For a cap beside a lifetime. `cap` is the setting as its user spells it."""
    if rules.max_keys is None or rules.lifetime is None:
        return None
    return (
        f"With a lifetime, {cap} is a last resort: once it evicts a key, every record under that cap goes to"
        f" the late output, new keys too, until {show_duration(rules.lifetime)} after the evicted key's time."
        f" Set {cap} well above the keys of a lifetime plus the lateness, or leave it out."
    )
