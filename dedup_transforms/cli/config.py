"""Flags from `--config FILE` and from DEDUP_ variables. They become words, so one parser checks them all."""

import argparse
import difflib
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Final

import msgspec

from dedup_transforms.cli.errors import UsageError, naming_files

_PREFIX: Final = "DEDUP_"
_ON_BEAM: Final = {"--flink_master", "--job_endpoint", "--runner"}
_SWITCH: Final = {"true": True, "1": True, "false": False, "0": False}


def with_config(
    parser: argparse.ArgumentParser, words: list[str], beam_flags: Callable[[], dict[str, argparse.Action]]
) -> list[str]:
    """A flag on the command line replaces its variable, and a variable its line in the file."""
    known = parser._option_string_actions
    if "--config" not in known or {"-h", "--help"}.intersection(words):
        return words
    finder = type(parser)(add_help=False)
    finder.add_argument("--config", default=os.environ.get(f"{_PREFIX}CONFIG"))
    path = finder.parse_known_args(words)[0].config
    found = {} if path is None else {_flag(name, known): value for name, value in _read(path).items()}
    for name in (name for name, value in found.items() if isinstance(value, dict)):
        raise UsageError(f"{path}: take out the section [{name[2:]}], since settings stand at the top")
    if "--config" in found:
        raise UsageError(f"{path}: one file can't name another")
    variables = {
        _flag(name.removeprefix(_PREFIX).lower(), known): name
        for name in os.environ
        if name.startswith(_PREFIX)
    }
    given = {word.partition("=")[0] for word in words}
    if _ON_BEAM & {*given, *found, *variables} and variables.keys() - known.keys():
        known = beam_flags() | known
    for flag, name in variables.items():
        if flag in known:
            found[flag] = _from_variable(name, known[flag])
        # Others may be secrets, or Kubernetes' own for a service named dedup.
        elif near := difflib.get_close_matches(flag, known, 1, 0.88):
            meant = _PREFIX + near[0][2:].upper().replace("-", "_")
            raise UsageError(f"unknown variable {name}: did you mean {meant}?")
    return [word for flag in found if flag not in given for word in _words(flag, found[flag], known)] + words


def _read(path: str) -> dict[str, Any]:
    try:
        with naming_files():
            return msgspec.toml.decode(Path(path).read_bytes(), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UsageError(f"{path} is not TOML: {error}") from error


def _flag(name: str, known: Collection[str]) -> str:
    """Ours have hyphens, and Beam's underscores."""
    ours = "--" + name.replace("_", "-")
    return ours if ours in known else f"--{name}"


def _from_variable(name: str, action: argparse.Action) -> Any:
    text = os.environ[name]
    if action.nargs == 0:
        return _SWITCH.get(text.lower(), text)
    return (text.splitlines() or text) if isinstance(action, argparse._AppendAction) else text


def _words(flag: str, value: Any, known: dict[str, argparse.Action]) -> Iterator[str]:
    is_switch = known[flag].nargs == 0 if flag in known else isinstance(value, bool)
    if is_switch != isinstance(value, bool):
        raise UsageError(f"{flag} takes {'true or false' if is_switch else 'text, a number or a list'}")
    if is_switch:
        yield from [flag] * value
    else:
        yield from (f"{flag}={own}" for own in (value if isinstance(value, list) else [value]))
