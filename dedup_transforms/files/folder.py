"""Which files of an output folder a run may replace: only those that an earlier run's summary lists.

While a run goes on, the list is in the summary's partial file. A live run's records can't be read
again, so its summary leaves its files out.
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Final

from dedup_transforms.files.disk import partial_of, replacing, sync_folder, writing
from dedup_transforms.files.job import Job
from dedup_transforms.formats.errors import FileError

SUMMARY: Final = "summary.json"
_LIST: Final = "replaceable"


class Folder:
    def __init__(self, job: Job, names: Collection[str]) -> None:
        assert job.output is not None
        self.path = Path(job.output)
        self._job, self._names = job, set(names)
        self._summary = self.path / SUMMARY

    def claim(self, resumed: Collection[str]) -> None:
        """Refuses a folder in which another's file has the name of an output, and takes the summary away."""
        earlier = self._replaceable() | set(resumed)
        for name in sorted(self._names - earlier):
            for path in (self.path / name, partial_of(self.path / name)):
                if path.is_file() and path.stat().st_size:
                    raise _in_the_way(path)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._note({_LIST: sorted(earlier - self._names if self._job.is_live else earlier | self._names)})
            self._summary.unlink(missing_ok=True)

    def complete(self, summary: Mapping[str, Any], stale: Collection[str]) -> None:
        """An earlier run's `stale` files would pass for this one's."""
        listed = self._replaceable() - (self._names if self._job.is_live else set())
        with writing(self.path):
            for name in listed.intersection(stale):
                (self.path / name).unlink(missing_ok=True)
            sync_folder(self.path)
            self._note({**summary, _LIST: sorted(listed.difference(stale))})
            partial_of(self._summary).replace(self._summary)
        sync_folder(self.path)

    def _note(self, contents: Mapping[str, Any]) -> None:
        with replacing(partial_of(self._summary)) as file:
            file.write(json.dumps(contents, indent=2).encode() + b"\n")

    def _replaceable(self) -> set[str]:
        listed: set[str] = set()
        for path in filter(Path.is_file, (self._summary, partial_of(self._summary))):
            try:
                summary = json.loads(path.read_bytes())
                if _LIST in summary:
                    listed.update(summary[_LIST])
                elif "invalid_by_reason" not in summary:
                    raise _in_the_way(path)
                elif not self._job.is_live:  # an earlier release wrote it, with no list
                    listed |= self._names
            except (ValueError, TypeError):
                raise _in_the_way(path) from None
        return listed


def _in_the_way(path: Path) -> FileError:
    return FileError(
        f"{path} would be erased, and it is not an output that a run could make again:"
        " move it away, or give another --output"
    )
