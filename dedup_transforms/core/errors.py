"""The error that sends one record to the `invalid` output, and those that refuse a setting."""

import re
import reprlib
import time
import traceback
from collections.abc import Callable
from typing import Any, Final, Literal

Reason = Literal[
    "unparseable",
    "tombstone",
    "several_events",
    "missing_key",
    "bad_key",
    "missing_time",
    "bad_time",
    "future_time",
    "missing_version",
    "bad_version",
    "bad_payload",
    "unencodable",
]


class BadRecord(ValueError):
    """A record that can't be judged. `reason` is short, to group by, and holds no payload."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


class Doubtful(BadRecord):
    """A record that an earlier release let through, so that it may be among seeds."""


def tombstone() -> BadRecord:
    return BadRecord("tombstone", "the record is a tombstone: it has no value")


_PAUSES: Final = (0.1, 0.4, 1.5)
# By name, since the classes of requests, urllib3, httpx and redis don't derive from Python's.
_PASSING: Final = {"ConnectionError", "TimeoutError", "Timeout", "NetworkError", "TimeoutException"}


def is_passing(error: BaseException) -> bool:
    """Whether it is the fault of a connection, and not of a record."""
    wrapped = getattr(error, "reason", None)  # as in urllib's URLError
    return any(kind.__name__ in _PASSING for kind in (*type(error).__mro__, *type(wrapped).__mro__))


def call(function: Callable[[Any], Any], argument: Any) -> Any:
    """Calls a user's function, and again while its error is a passing one. The last is left to the runner."""
    for pause in _PAUSES:
        try:
            return function(argument)
        except Exception as error:
            if not is_passing(error):
                raise
        time.sleep(pause)
    return function(argument)


def as_bad_record(error: Exception, reason: Reason, what: str, hint: str | None = None) -> BadRecord:
    """Raises the error itself if it is a passing one."""
    if is_passing(error):
        raise error
    ending = f"; {hint}" if hint and hint not in str(error) else ""
    if isinstance(error, BadRecord):
        return BadRecord(error.reason, error.message + ending) if ending else error
    return BadRecord(reason, f"{what}: {type(error).__name__}: {error}{ending}")


_PLACEHOLDER: Final = re.compile(r'\$(\w+)(?:="(\w+)")?')


class _Refusal(Exception):
    """In the template, `$name` is filled from `texts`. If it is not there it is a setting, which may have
    a choice, as in `$expiry="sliding"`. Users' values go in `texts`, never in the template.
    """

    def __init__(self, template: str, /, **texts: str) -> None:
        self._template = template
        self._texts = texts
        named = (name for name, _ in _PLACEHOLDER.findall(template) if name not in texts)
        self.settings = tuple(dict.fromkeys(named))
        super().__init__(str(self))

    def __str__(self) -> str:
        return self.reword(lambda setting, choice: f'{setting}="{choice}"' if choice else setting)

    def reword(self, spell: Callable[[str, str | None], str], **texts: str) -> str:
        """The message, with settings as `spell(setting, choice)` writes them, and `texts` for its own."""
        texts = self._texts | texts
        return _PLACEHOLDER.sub(lambda m: texts[m[1]] if m[1] in texts else spell(m[1], m[2]), self._template)


class SettingError(_Refusal, ValueError):
    """A setting's value is wrong, or doesn't go with another's. `settings` names them."""


class SettingTypeError(_Refusal, TypeError):
    """A setting's value is of the wrong type. `settings` names it."""


def describe_error(error: Exception) -> tuple[str, str]:
    """Its message and its stack, with no lone surrogate: an error may quote one, and coders refuse them."""
    texts = str(error), "".join(traceback.format_exception(error))
    message, stack = (text.encode("utf-8", "backslashreplace").decode() for text in texts)
    return message, stack


def release_frames(error: Exception) -> None:
    """They hold the batch that holds the error, so only the garbage collector would free it, much later."""
    error.__traceback__ = error.__cause__ = error.__context__ = None


def brief(value: object) -> str:
    """Quotes a user's value for a message: short, and with no control characters."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"  # Python refuses to print the largest ones
    return _SHORT.repr(value)


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
