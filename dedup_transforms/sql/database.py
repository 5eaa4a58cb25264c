"""What the sink needs of a database, whatever the columns of its table."""

import abc
import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Final, NamedTuple

from dedup_transforms.core.errors import SettingError, brief

FORMAT: Final = 1
MAX_NAME_BYTES: Final = 63  # PostgreSQL would cut a longer name short, and two tables could become one.

Values = tuple[Any, ...]


class Slot(NamedTuple):
    """How a table's column takes the values that are meant for it."""

    cast: str = ""
    """SQL to follow a value."""
    fits: Callable[[Any], bool] | None = None
    """False for a value that the column would change, or refuse without saying that it did."""
    merges_spellings: bool = False
    """Whether texts that differ, as by case, are one value to it."""


class Database(abc.ABC):
    """Holds at most one connection. Tables are given by their names, unquoted."""

    TYPES: ClassVar[Mapping[type, str]]
    """The type of column for each type of value."""
    ROWS_SEE_EACH_OTHER: ClassVar[bool]
    """Whether each row of a `write` sees what those before it wrote."""

    place: str
    """It tells this database from others, and holds no secret."""
    _connection: Any = None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def execute(self, statement: str) -> Any:
        """Returns the first row, if there is one."""
        cursor = self._connection.execute(statement)
        return next(iter(cursor.fetchall()), None) if cursor.description else None

    @abc.abstractmethod
    def attempt(self, seconds: float) -> AbstractContextManager[None]:
        """Surrounds all use. It connects if need be, and raises rather than wait for longer than this."""

    @abc.abstractmethod
    def transaction(self, locks: Sequence[int] = ()) -> AbstractContextManager[None]:
        """A durable transaction that no other with one of the same locks runs beside."""

    @abc.abstractmethod
    def write(self, start: str, end: str, columns: Mapping[str, type], rows: Sequence[Values]) -> int:
        """Runs the statement `start given end`, where `given` is a relation of these rows, in order.

        Returns the number of rows that it changed.
        """

    @abc.abstractmethod
    def fetch(self, start: str, end: str, columns: Mapping[str, type], rows: Sequence[Values]) -> list[Any]:
        """As `write`, for a statement that returns rows."""

    def confirm(self) -> None:  # noqa: B027
        """Makes a transaction that has written nothing wait until what it has seen is durable."""

    @abc.abstractmethod
    def slots(self, table: str, columns: Mapping[str, type]) -> dict[str, Slot]:
        """Raises ValueError if the table lacks a column, or has it with a type that doesn't suit."""

    @abc.abstractmethod
    def exists(self, table: str) -> bool: ...

    def has_row_policies(self, table: str) -> bool:
        return False

    def may_write(self, table: str) -> bool:
        """Whether the user may create the table, or change its rows if it exists."""
        return True

    def check_durable(self, table: str) -> None:  # noqa: B027
        """Raises ValueError if a crash would empty the table."""

    @abc.abstractmethod
    def may_pass(self, error: Exception) -> bool:
        """Whether the same work may succeed later, on a new connection."""

    @abc.abstractmethod
    def is_refusal(self, error: Exception) -> bool:
        """Whether the error is of a kind that a row can cause."""

    @abc.abstractmethod
    def is_unavoidable(self, refusal: Exception, table: str, filled: Collection[str]) -> bool:
        """Whether it is certain that no values in the `filled` columns would have fared better.

        In doubt the answer is no: a wrong yes would let one bad row stop a job for good.
        """


def check_name(name: object, subject: str) -> None:
    if not isinstance(name, str) or not 0 < len(name.encode()) <= MAX_NAME_BYTES or "\0" in name:
        raise SettingError(f"{subject} a name of 1 to {MAX_NAME_BYTES} bytes, not $value", value=brief(name))


def check_format(first_row: Values | None, subject: str = "it") -> None:
    if first_row and first_row[0] != FORMAT:
        raise ValueError(f"{subject} has format {brief(first_row[0])}, not {FORMAT}")


def unsuitable(column: str, kind: type, declared: str | None) -> ValueError:
    if declared is None:
        return ValueError(f"it has no column {brief(column)}")
    return ValueError(f"its column {brief(column)} is {brief(declared)}, which is not for {kind.__name__}")


def lock_number(name: bytes) -> int:
    """One of 256 advisory locks: PostgreSQL has room for only a few thousand."""
    return int.from_bytes(b"dedup\0\0" + hashlib.sha256(name).digest()[:1], "big")


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def mentions(definition: str, column: str) -> int:
    """How often SQL text may name a column. A comment or a string counts too, which only adds doubt."""
    name = re.escape(column).replace('"', '""?')
    return len(re.findall(rf"(?<!\w){name}(?!\w)", definition, re.IGNORECASE))
