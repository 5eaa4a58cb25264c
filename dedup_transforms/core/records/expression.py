"""Fields that a name can't say: JMESPath, on every kind of record that field names work on."""

import enum
import re
import unicodedata
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

import jmespath
from jmespath import functions, visitor

from dedup_transforms.core.errors import SettingError, SettingTypeError, brief
from dedup_transforms.core.micros import instant_nanos
from dedup_transforms.core.records.fields import MISSING, Computed, Field, get_field, members
from dedup_transforms.core.records.json_numbers import read_json, read_number

_Node = dict[str, Any]
_Path = tuple[str, ...]

_LSN: Final = re.compile(r"([0-9A-Fa-f]{1,8})/([0-9A-Fa-f]{1,8})")


class Expression(Computed):
    """A JMESPath expression, to give in place of a field name: `Expression("after.id || before.id")`.

    As a key, a list counts as key fields. Besides JMESPath's own functions, `from_json(text)` reads JSON
    inside text, `fold(text)` applies NFKC, casefold and strip, and `lsn(text)` is the number of a position in
    PostgreSQL's log. `||` skips false and empty values as well as null; `not_null(a, b)` skips only null.

    Args:
        text: The expression. Saved state compares it, character for character.
    """

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise SettingTypeError("an expression must be text, not $value", value=brief(text))
        paths: list[_Path | None] = []
        try:
            self._tree: _Node = jmespath.compile(text).parsed
            paths.append(_trace(self._tree, (), paths))
        except (ValueError, RecursionError) as error:
            cause = str(error).partition("\n")[0].removesuffix(", for expression:").rstrip(":")
            raise SettingError(
                "$value is not a JMESPath expression: $cause", value=brief(text), cause=cause
            ) from None
        if all(path is None for path in paths):
            raise SettingError(
                "the expression $value reads nothing of a record, so it is the same for all of them."
                " A name goes in double quotes, and single quotes make text",
                value=brief(text),
            )
        self.text = text
        self.fields = tuple(dict.fromkeys(".".join(path) for path in paths if path))
        """The names of the fields that it reads."""
        self.reads_whole = () in paths
        """Whether it also reads the record as a whole, as `@` and `*` do."""

    @property
    def is_name(self) -> bool:
        """Whether it says no more than a field name does."""
        return _as_name(self._tree) is not None

    @property
    def needs_types(self) -> bool:
        """Whether it compares a field with a value other than text, which no text would equal."""
        return _needs_types(self._tree)

    def evaluate(self, record: Any) -> Any:
        """The value for a record, with None for what is missing. Raises if a function refuses a value."""
        return _INTERPRETER.visit(self._tree, _listed(record))

    def __repr__(self) -> str:
        return f"Expression({self.text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.text,)


def names_read(*sources: object) -> list[str]:
    """The names that these field names and expressions read. Anything else, such as a function, has none."""
    each = (s.fields if isinstance(s, Expression) else [s] if isinstance(s, str) else [] for s in sources)
    return list(dict.fromkeys(name for names in each for name in names))


def read_lsn(text: str) -> int | None:
    found = _LSN.fullmatch(text)
    return found and int(found[1], 16) << 32 | int(found[2], 16)


def _trace(node: _Node, at: _Path | None, used: list[_Path | None]) -> _Path | None:
    """Where in the record the node's value is, if its input is `at`. None is a value that was computed.

    The places that go into a computed value are added to `used`.
    """
    kind, children = node["type"], node["children"]
    if kind == "field":
        return None if at is None else (*at, node["value"])
    if kind in ("current", "identity", "subexpression", "index_expression", "pipe"):
        for child in children:
            at = _trace(child, at, used)
        return at
    if kind in ("index", "slice"):
        used.append(at)
        return None
    if kind == "function_expression":
        _check_call(node["value"], len(children))
    for position, child in enumerate(children):
        is_for_each_element = kind == "expref" or (kind.endswith("projection") and position > 0)
        used.append(_trace(child, None if is_for_each_element else at, used))
    return None


def _check_call(name: str, count: int) -> None:
    """The library would find these only at a record, and every record would be invalid."""
    if name not in _Functions.FUNCTION_TABLE:
        raise ValueError(f"there is no function {name}()")
    wanted = _Functions.FUNCTION_TABLE[name]["signature"]
    if count < len(wanted) or (count > len(wanted) and not wanted[-1].get("variadic")):
        raise ValueError(f"{name}() takes {len(wanted)} argument{'s' * (len(wanted) > 1)}, not {count}")


def _needs_types(node: _Node) -> bool:
    children = [child for child in node["children"] if isinstance(child, dict)]
    is_typed = any(child["type"] == "literal" and not isinstance(child["value"], str) for child in children)
    if node["type"] == "comparator" and is_typed and any(map(_as_name, children)):
        return True
    return any(map(_needs_types, children))


def _as_name(node: _Node) -> str | None:
    steps = node["children"] if node["type"] == "subexpression" else [node]
    names = [step["value"] for step in steps if step["type"] == "field"]
    return ".".join(names) if len(names) == len(steps) else None


def _listed(value: Any) -> Any:
    return list(value) if type(value) is tuple else value


def _find(record: Any, name: Field) -> Any:
    value = get_field(record, name)
    return None if value is MISSING else _listed(value)


def _as_json(value: Any) -> Any:
    """The library's functions know only JSON's types, and `to_string` would print an object's address."""
    if value is None or type(value) in (str, int, float, bool, visitor._Expression):
        return value
    if isinstance(value, enum.Enum):
        return _as_json(value.value)
    if isinstance(value, bytes | bytearray | memoryview):
        return str(value, "utf-8", "surrogateescape")
    if isinstance(value, str | float):
        return str(value) if isinstance(value, str) else float(value)
    if isinstance(value, UUID) or instant_nanos(value) is not None:
        return value
    if (named := members(value)) is not None:
        names = sorted((name for name in named if name is not None), key=str)  # a retry may reorder them
        return {name: _as_json(named[name]) for name in names}
    return list(map(_as_json, value)) if isinstance(value, list | tuple) else value


class _Functions(functions.Functions):
    def call_function(self, name: str, arguments: list[Any]) -> Any:
        only_picks = name == "not_null"  # so it gives the very value that a field name would
        return super().call_function(name, arguments if only_picks else list(map(_as_json, arguments)))

    @functions.signature({"types": ["string", "null"]})
    def _func_from_json(self, text: str | None) -> Any:
        return read_json(text) if text else None  # a table's null is an empty cell

    @functions.signature({"types": []})
    def _func_fold(self, value: Any) -> Any:
        if isinstance(value, list | dict):
            raise TypeError("fold() takes one text, not a list or an object")
        return unicodedata.normalize("NFKC", value).casefold().strip() if isinstance(value, str) else value

    @functions.signature({"types": ["string", "number", "null"]})
    def _func_lsn(self, position: Any) -> Any:
        """Debezium writes the same position as a number."""
        if not isinstance(position, str):
            return position
        if (text := position.strip()).isdigit() or not text:
            return int(text) if text else None
        if (number := read_lsn(text)) is None:
            raise ValueError(f"lsn() takes a position such as 0/16B3748, not {brief(position)}")
        return number

    @functions.signature({"types": []})
    def _func_to_number(self, value: Any) -> Any:
        """The library's own cuts a Decimal's fraction off and rounds long text, which would merge keys."""
        if isinstance(value, Decimal):
            return value
        number = super()._func_to_number(value)
        return read_number(value.strip()) if isinstance(value, str) and type(number) is float else number


class _Interpreter(visitor.TreeInterpreter):
    """Finds members as a field name does, where the library knows only dicts and lists."""

    def visit_field(self, node: _Node, value: Any) -> Any:
        return _find(value, node["value"])

    def visit_index(self, node: _Node, value: Any) -> Any:
        return _find(value, node["value"]) if isinstance(value, list | tuple) else None

    def visit_subexpression(self, node: _Node, value: Any) -> Any:
        found = super().visit_subexpression(node, value)
        if found is None and (name := _as_name(node)):
            return _find(value, name)  # a table's column may have dots in its name
        return found

    def visit_value_projection(self, node: _Node, value: Any) -> Any:
        source, each = node["children"]
        rooted = {"children": [{"type": "identity"}, each]}
        return super().visit_value_projection(rooted, _as_json(self.visit(source, value)))


_INTERPRETER: Final = _Interpreter(jmespath.Options(custom_functions=_Functions()))
