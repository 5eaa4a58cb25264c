"""All that records are judged by: how their keys and times are read, and the rules."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from typing import Any, Final

from dedup_transforms.core.errors import BadRecord, SettingError, SettingTypeError, brief, call
from dedup_transforms.core.micros import DurationLike, show_duration, show_time
from dedup_transforms.core.records.expression import Expression, names_read
from dedup_transforms.core.records.fields import Field, get_field
from dedup_transforms.core.records.keys import CONTENT, KEY_ENCODING_VERSION
from dedup_transforms.core.records.older import Edition, continue_description
from dedup_transforms.core.records.reading import (
    EventTimeReader,
    Function,
    KeyReader,
    Selector,
    check_function,
    parse_record,
)
from dedup_transforms.core.records.times import TimeReader, read_seen_since
from dedup_transforms.core.records.versions import VERSION_FORMAT, OrderBy, VersionReader
from dedup_transforms.core.rules.latest import LATEST_FORMAT
from dedup_transforms.core.rules.rules import Rules, Verdict

NO_KEY: Final[Any] = object()
"""As `key`, where records are judged by their times or their texts."""
BY_EVENT_TIME: Final = "the event time"
"""The stored description of no `order_by`."""


@dataclass(frozen=True)
class Settings:
    """By default there are no keys, and a record's time is its timestamp."""

    keys: KeyReader | None = None
    times: EventTimeReader = field(default_factory=lambda: EventTimeReader(None, TimeReader(), None))
    parse: Function | None = None
    rules: Rules = field(default_factory=Rules)
    key_version: str | int | None = None
    order_by: VersionReader | None = None
    """Without it, a record's version is its event time."""
    lateness: int | None = None
    """None if it was not given."""
    is_by_place: bool = False
    """Whether a record's version is its place in the input, since it has no other."""
    compares_by_default: bool = False
    edition: Edition = Edition.CURRENT

    def __post_init__(self) -> None:
        check_function(self.parse, "parse", "json.loads")
        if getattr(self.parse, "has_schemas", False) and CONTENT in self.selectors:
            what, remedy = "$compare_content", "$compare"
            if CONTENT in self.selected["key"]:
                what, remedy = "$content", "$key"
            elif self.compares_by_default:
                what = "$keep latest compares whole records, and that"
            raise SettingError(
                f"{what} doesn't go with a schema registry, since a retry under a newer schema has other"
                f" fields. Name some with {remedy}",
                content="CONTENT",
                compare_content="compare=CONTENT",
            )

    @classmethod
    def of(
        cls,
        key: Selector = NO_KEY,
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
        allow_placeholders: bool = False,
        text_versions: bool = False,
        stamped: bool = True,
        finds_conflicts: bool = True,
    ) -> "Settings":
        """The arguments are those of `DeduplicateEvents` and `KeepLatest`, but for the last two.

        `stamped` says that records have timestamps. Without `finds_conflicts`, `compare` has no default.
        """
        is_by_place = keeps_latest and order_by is None and event_time is None and not stamped
        if keeps_latest:
            _check_latest(key, lifetime, expiry, max_keys)
        elif order_by is not None:
            raise SettingError("$order_by needs $keep latest too")
        if text_versions and order_by is None:
            raise SettingError("$text_versions says how to read $order_by: give it too")
        if is_by_place and (compare is not None or ignore):
            raise SettingError(
                f"$keep latest with {'$ignore' if ignore else '$compare'} needs $order_by or $event_time,"
                " or no two records would have the same version"
            )
        if not isinstance(key_version, str | int | None):
            raise SettingTypeError(
                "$key_version must be text or a whole number, not $value", value=brief(key_version)
            )
        if by_default := keeps_latest and finds_conflicts and compare is None and not is_by_place:
            compare = CONTENT
        keys = (
            None if key is NO_KEY else KeyReader(key, compare, ignore, allow_placeholders=allow_placeholders)
        )
        if keys and by_default:  # a shuffle can rename a record's class, which must not make a conflict
            keys.has_class_names = False
        if keys and getattr(parse, "has_schemas", False):
            keys.whole_fields = getattr(parse, "names", ())  # those beside the value
        rules = Rules.from_settings(allowed_lateness, lifetime, expiry, max_keys, compare is not None)
        reader = TimeReader(time_unit, time_format, timezone, strict=lifetime is not None)
        return cls(
            keys,
            EventTimeReader(event_time, reader, max_future, rules.lifetime),
            parse,
            replace(rules, keeps_latest=keeps_latest),
            key_version,
            order_by=None if order_by is None else VersionReader(order_by, text_versions, reader.zone),
            lateness=None if allowed_lateness is None else rules.lateness,
            is_by_place=is_by_place,
            compares_by_default=by_default,
        )

    @property
    def keeps_latest(self) -> bool:
        return self.rules.keeps_latest

    @property
    def selected(self) -> dict[str, tuple[Any, ...]]:
        """By setting, the field names, expressions, functions and `CONTENT` that are read from a record."""
        given = {
            "key": self.keys and self.keys.key,
            "event_time": self.times.event_time,
            "order_by": self.order_by and self.order_by.order_by,
            "compare": self.keys and self.keys.compare,
        }
        return {name: v if isinstance(v, tuple) else (v,) for name, v in given.items() if v is not None}

    @property
    def selectors(self) -> tuple[Any, ...]:
        return sum(self.selected.values(), ())

    @property
    def fields(self) -> tuple[str, ...] | None:
        """The names of all the fields that are read, or None if names can't tell."""
        is_named = (
            isinstance(s, str) or (isinstance(s, Expression) and not s.reads_whole) for s in self.selectors
        )
        return tuple(names_read(*self.selectors)) if all(is_named) else None

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        """Those that a record can get."""
        return self.rules.verdicts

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

    def continuing(self, stored: Mapping[str, str], current: Mapping[str, str] | None = None) -> "Settings":
        """These settings, reading records as the state with the description `stored` has them.

        Raises ValueError if they differ from it. `current` is for a description other than `describe()`.
        """
        return replace(self, edition=Edition.of(continue_description(stored, current or self.describe())))

    def read_seen_since(self, since: object, now: int) -> int | None:
        """Refuses a value that would be another time in a record: one too early lets retries through."""
        if (time := read_seen_since(since)) is None:
            return None
        with suppress(BadRecord):
            if (in_a_record := self.times.times.read(since)) != time:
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
            record = element if self.parse is None else parse_record(self.parse, element)
            if not isinstance(self.keys.key, tuple):
                return call(self.keys.key, record)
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
            **self.describe_reading(),
            "key_version": str(self.key_version),
            "the key encoding": str(KEY_ENCODING_VERSION),
        }

    def describe_reading(self) -> dict[str, str]:
        return self.edition.describe()


def _check_latest(key: Selector, lifetime: object, expiry: str, max_keys: object) -> None:
    if key is CONTENT:
        raise SettingError(
            "$content doesn't go with $keep latest: a new version would be another key, so give $key fields",
            content="CONTENT",
        )
    clashes = {
        "$lifetime": (lifetime is not None, "an older version would follow a newer one"),
        "$expiry": (expiry != "fixed", "there is no lifetime to renew"),
        "$max_keys": (max_keys is not None, "a key's version must be held while older ones can come"),
    }
    for setting, (is_given, reason) in clashes.items():
        if is_given:
            raise SettingError(f"{setting} doesn't go with $keep latest: {reason}")


def describe_latest(order_by: VersionReader | None) -> dict[str, str]:
    by_time = {"order_by": BY_EVENT_TIME, "version_format": str(VERSION_FORMAT)}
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
