"""The flags that give `--output-table` typed columns and deletes."""

import argparse
import json
import re
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

from dedup_transforms.cli.errors import UsageError
from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.records.expression import Expression

_TYPES: Final[dict[str, type]] = {
    "int": int,
    "float": float,
    "decimal": Decimal,
    "str": str,
    "text": str,
    "bool": bool,
    "bytes": bytes,
    "datetime": datetime,
    "timestamp": datetime,
    "date": date,
    "uuid": UUID,
    "json": dict,
}
_COLUMN: Final = re.compile(
    r"(?P<name>[^:=]+):(?P<type>[^:=]*)(?::(?P<form>[^=]+))?(?:=(?P<source>.*))?", re.DOTALL
)


def add_table_options(parser: argparse.ArgumentParser) -> None:
    table = parser.add_argument_group("the table's columns")
    table.add_argument(
        "--column",
        action="append",
        metavar="NAME:TYPE=EXPR",
        help="store this JMESPath expression (default: the field NAME) in a typed column, instead of the"
        f" whole value; repeat it for each. TYPE is one of {', '.join(_TYPES)};"
        " a time's unit or format may follow, as in datetime:days",
    )
    table.add_argument(
        "--key-column",
        action="append",
        metavar="NAME",
        help="a --column that is the table's unique key; repeat it for several",
    )
    table.add_argument(
        "--delete-when", metavar="EXPR", help="remove the key's row when this is true, as in \"op == 'd'\""
    )


def table_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Arguments of `WriteToSql`, to put over the others. Raises UsageError."""
    flags = {"--column": args.column, "--key-column": args.key_column, "--delete-when": args.delete_when}
    for flag, value in flags.items():
        if value is not None and not args.output_db:
            raise UsageError(f"{flag} needs --output-db and --output-table")
    columns: dict[str, tuple[Any, ...]] = {}
    for text in args.column or ():
        if (found := _COLUMN.fullmatch(text)) is None:
            raise UsageError(f"--column must be as in cents:int=after.cents, not {brief(text)}")
        name, kind, form, source = found.groups()
        if kind.lower() not in _TYPES:
            raise UsageError(f"the type of a --column is one of {', '.join(_TYPES)}, not {brief(kind)}")
        if name in columns:
            raise UsageError(f"--column {brief(name)} is given twice")
        columns[name] = (
            _expression("--column", json.dumps(name) if source is None else source),
            _TYPES[kind.lower()],
            *filter(None, [form]),
        )
    settings: dict[str, Any] = {"columns": columns, "value": None} if columns else {}
    for name in args.key_column or ():
        if name not in columns:
            raise UsageError(f"--key-column {brief(name)} is not the name of a --column")
        settings["key_columns"] = args.key_column
    if args.delete_when is not None:
        settings["delete_when"] = _expression("--delete-when", args.delete_when)
    return settings


def _expression(flag: str, text: str) -> Expression:
    try:
        return Expression(text)
    except SettingError as error:
        raise UsageError(f"in {flag}, {error}") from error
