"""What the commands say when they can't go on."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from dedup_transforms.formats.errors import FileError


class UsageError(Exception):
    """Ends the command with exit status 2 and one line that names the cause."""

    status = 2

    def __str__(self) -> str:
        return printable(super().__str__())


class Failure(UsageError):
    """The settings may be right: a server failed the job, or it could not go on."""

    status = 1


def printable(text: str) -> str:
    """Spells out control characters, so that users' text can't drive the terminal or break the line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Beam warns as it is imported and as it runs, of nothing that a user of the command can act on."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def naming_files() -> Iterator[None]:
    """Turns a file's fault into a UsageError."""
    try:
        yield
    except BrokenPipeError:
        raise
    except FileError as error:
        raise UsageError(str(error)) from error
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from error


def say(line: str) -> None:
    """If nobody is listening any more, the work goes on and its status stands."""
    try:
        print(printable(line), file=sys.stderr, flush=True)
    except BrokenPipeError:
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """For a closed pipe. Python flushes the stream again as it exits, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
