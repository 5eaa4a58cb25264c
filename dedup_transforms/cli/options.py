"""The flags that both commands share, and their translation into the transform's settings."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

from dedup_transforms.cli.errors import UsageError
from dedup_transforms.core.errors import SettingError, SettingTypeError
from dedup_transforms.core.records.expression import Expression
from dedup_transforms.core.records.keys import CONTENT
from dedup_transforms.core.settings import NO_KEY, Settings

_RENAMED: Final = {
    "event_time": "time",
    "text": "similar",
    "topics": "topic",
    "url": "output_db",
    "table": "output_table",
    "columns": "column",
    "key_columns": "key_column",
}
# CONTENT is a value in the library and two flags here, so these clashes of settings need other words.
_CLASHES: Final[dict[tuple[str, ...], str]] = {
    (
        "compare",
        "key",
    ): "--compare and --compare-content need --key, not --content: equal contents never conflict",
    ("ignore", "key", "compare"): (
        "--ignore leaves fields out of the content: use it with --content or --compare-content"
    ),
}


def add_rule_options(parser: argparse.ArgumentParser) -> None:
    same = parser.add_argument_group("which records are the same")
    same.add_argument("--key", action="append", metavar="FIELD", help="a key field; repeat it for several")
    same.add_argument(
        "--key-expr",
        action="append",
        dest="key",
        type=_read_expression,
        metavar="EXPR",
        help="the key as a JMESPath expression, such as 'after.id || before.id' or 'fold(email)'",
    )
    same.add_argument("--content", action="store_true", help="use the whole record as the key")
    same.add_argument(
        "--ignore",
        action="append",
        metavar="FIELD",
        help="leave a field that retries change out of the content",
    )
    same.add_argument(
        "--compare",
        action="append",
        metavar="FIELD",
        help="a repeated key with another value in this field is a conflict, not a duplicate",
    )
    same.add_argument("--compare-content", action="store_true", help="as --compare, for the whole record")
    same.add_argument(
        "--allow-placeholders",
        action="store_true",
        help="take keys such as NA, NULL or 1.23457E+15 as real ids; otherwise their records are invalid",
    )
    same.add_argument("--exact-numbers", action="store_true", help="JSON numbers are exact (always so)")

    time = parser.add_argument_group("event time")
    time.add_argument("--time", metavar="FIELD", help="the field with the time, which retries must keep")
    time.add_argument(
        "--allowed-lateness", metavar="DURATION", help="how far behind a record may be, such as 10s, 5m or 1d"
    )
    time.add_argument(
        "--time-unit",
        metavar="UNIT",
        help="s, ms, us, ns, days, excel or ticks (default: by a number's size)",
    )
    time.add_argument(
        "--time-format", metavar="FORMAT", help="a strptime format, such as '%%d/%%m/%%Y %%H:%%M'"
    )
    time.add_argument("--timezone", metavar="ZONE", help="the zone of times that give none (default: UTC)")
    time.add_argument(
        "--max-future",
        default="1h",
        metavar="DURATION|none",
        help="a time further ahead of the clock is invalid (default: 1h)",
    )

    memory = parser.add_argument_group("how long keys are remembered")
    memory.add_argument("--lifetime", metavar="DURATION", help="a key may rightly recur after this long")
    memory.add_argument(
        "--expiry",
        choices=["fixed", "sliding"],
        default="fixed",
        help="whether a duplicate renews the lifetime (sliding) or not (fixed, the default)",
    )
    memory.add_argument(
        "--max-keys", type=int, metavar="N", help="hold at most N keys; retries of those let go are late"
    )
    memory.add_argument("--shards", type=int, metavar="N", help="how many parts the keys are kept in on Beam")


def add_keep_options(parser: argparse.ArgumentParser) -> None:
    kept = parser.add_argument_group("which of a key's records is kept")
    kept.add_argument(
        "--keep",
        choices=["first", "latest"],
        default="first",
        help="the first to arrive (the default), or the latest version",
    )
    kept.add_argument(
        "--order-by",
        action="append",
        type=_read_order,
        metavar="FIELD",
        help="the field with the version, or lsn(FIELD); repeat it for several (default: --time)",
    )
    kept.add_argument(
        "--text-versions",
        action="store_true",
        help="order versions that are neither numbers nor times as text; otherwise they are invalid",
    )


def read_settings(args: argparse.Namespace, **overrides: Any) -> Settings:
    keyless = overrides.get("key") is NO_KEY
    with naming_flags():
        return Settings.of(**settings_arguments(args, keyless) | overrides)


def settings_arguments(args: argparse.Namespace, keyless: bool = False) -> dict[str, Any]:
    """The keyword arguments of `Settings.of`."""
    flags = {"--key-expr" if isinstance(field, Expression) else "--key" for field in args.key or ()}
    if len(flags) > 1:
        raise UsageError("give --key or --key-expr, not both: an expression can list fields, as [a, fold(b)]")
    if args.key and args.content:
        raise UsageError(f"give {flags.pop()} or --content, not both")
    if not (args.key or args.content or keyless):
        raise UsageError(
            "say which records are the same: give --key FIELD, or --content for the whole record"
        )
    if args.compare and args.compare_content:
        raise UsageError("give --compare or --compare-content, not both")
    return {
        "key": CONTENT if args.content else args.key,
        "event_time": args.time,
        "allowed_lateness": args.allowed_lateness,
        "time_unit": args.time_unit,
        "time_format": args.time_format,
        "timezone": args.timezone,
        "max_future": None if args.max_future.lower() == "none" else args.max_future,
        "ignore": args.ignore,
        "lifetime": args.lifetime,
        "expiry": args.expiry,
        "max_keys": args.max_keys,
        "compare": CONTENT if args.compare_content else args.compare,
        "allow_placeholders": args.allow_placeholders,
        "keeps_latest": args.keep == "latest",
        "order_by": args.order_by,
        "text_versions": args.text_versions,
    }


@contextmanager
def naming_flags() -> Iterator[None]:
    """Turns the library's refusal of a setting into a UsageError that names the flag."""
    try:
        yield
    except (SettingError, SettingTypeError) as error:
        message = _CLASHES.get(error.settings) or error.reword(
            _as_flag, durations="a duration", content="--content", compare_content="--compare-content"
        )
        raise UsageError(message) from error
    except (ValueError, TypeError) as error:
        raise UsageError(str(error)) from error


def _read_expression(text: str) -> Expression:
    try:
        return Expression(text)
    except SettingError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _read_order(text: str) -> str | Expression:
    return _read_expression(text) if text.startswith("lsn(") else text


def _as_flag(setting: str, choice: str | None) -> str:
    flag = "--" + _RENAMED.get(setting, setting).replace("_", "-")
    return f"{flag} {choice}" if choice else flag
