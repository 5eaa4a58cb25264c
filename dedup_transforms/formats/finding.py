"""From the words that name inputs to files: globs, folders, and the columns that folders' names give."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Final, NamedTuple, NoReturn
from urllib.parse import unquote

from dedup_transforms.formats.blocks import Folders
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.streams import STDIN, file_systems, is_remote

_NULL: Final = "__HIVE_DEFAULT_PARTITION__"
_TABLE_LOGS: Final = ("_delta_log", ".hoodie")  # of Delta Lake and Hudi


class Found(NamedTuple):
    names: list[str]
    folders: dict[str, Folders]
    """For the files that were found in a folder."""


def find_inputs(patterns: Iterable[str]) -> Found:
    """Expands globs and folders, each in name order. A file whose name looks like a glob is taken as is."""
    found = Found([], {})
    for pattern in patterns:
        if is_remote(pattern):
            names = _match_remote(pattern)
        elif pattern != STDIN and os.path.isdir(pattern):
            if not (names := list(_files_below(pattern))):
                raise FileError(f"{pattern} is a folder with no files")
            found.folders.update({name: _columns(os.path.relpath(name, pattern)) for name in names})
        elif pattern == STDIN or os.path.exists(pattern):
            names = [pattern]
        else:
            matches = glob.glob(pattern, recursive=True)
            names = [name for name in matches if not os.path.isdir(name)]
            if matches and not names:
                raise FileError(f"{pattern} matches only folders: name them, or the folder above them")
        if not names:
            raise FileError(f"{pattern}: no such file")
        found.names.extend(sorted(names, key=natural_order))
    if STDIN in found.names and len(found.names) > 1:
        raise FileError("standard input (-) can't be mixed with other inputs")
    return found


def natural_order(name: str) -> tuple[str, str]:
    """Puts day9 before day10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(40), name), name


def unread_folders(name: str, read: Mapping[str, Folders]) -> dict[str, str | None]:
    """The name=value folders of a file that are not read as columns."""
    return dict(pair for pair in _columns(name) if pair not in read.get(name, ()))


def differing_folders(names: Sequence[str], read: Mapping[str, Folders]) -> list[str]:
    each = [unread_folders(name, read) for name in names]
    named = dict.fromkeys(column for columns in each for column in columns)
    return [column for column in named if len({columns.get(column) for columns in each}) > 1]


def _files_below(folder: str) -> Iterator[str]:
    """Less the marks, checksums and work in progress that writers such as Spark leave."""

    def is_data(name: str) -> bool:
        return not name.startswith(".") and (not name.startswith("_") or "=" in name)

    def fail(error: OSError) -> NoReturn:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if log := next((name for name in _TABLE_LOGS if name in folders), None):
            raise FileError(
                f"{parent} is a table whose {log} says which files count, and the others hold deleted or"
                " earlier rows: export the table, or name the files, as with a glob"
            )
        folders[:] = filter(is_data, folders)
        yield from (os.path.join(parent, name) for name in files if is_data(name))


def _columns(path: str) -> Folders:
    pairs = (folder.partition("=") for folder in path.replace(os.sep, "/").split("/")[:-1])
    named = {unquote(name): value for name, equals, value in pairs if name and equals}
    return tuple((name, None if value == _NULL else unquote(value)) for name, value in named.items())


def _match_remote(pattern: str) -> list[str]:
    try:
        return [match.path for match in file_systems().match([pattern])[0].metadata_list]
    except (ValueError, OSError) as error:
        if pattern.startswith("s3://") and not find_spec("boto3"):
            raise FileError(f"{pattern} needs S3's client: pip install 'dedup-transforms[s3]'") from error
        raise FileError(f"{pattern} can't be reached: {error}") from error
