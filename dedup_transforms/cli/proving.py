"""What `kafka --dry-run`, `audit` and `recover` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from dedup_transforms.cli.errors import UsageError
from dedup_transforms.cli.kafka_flags import TIME_HELP
from dedup_transforms.cli.kafka_request import Request
from dedup_transforms.cli.options import naming_flags
from dedup_transforms.cli.report import Bar
from dedup_transforms.core.errors import BadRecord, brief
from dedup_transforms.core.micros import read_duration
from dedup_transforms.core.records.times import TimeReader
from dedup_transforms.formats.errors import FileError
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.preflight import Preflight
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.prove.scanner import Scanner


def read_time(text: str | None, flag: str, default: int, now: int) -> int:
    if text is None:
        return default
    try:
        return TimeReader().read(text)
    except BadRecord:
        try:
            return now - read_duration(text, flag)
        except ValueError:
            raise UsageError(f"{flag} must be {TIME_HELP}, not {brief(text)}") from None


@contextmanager
def scanning(request: Request, failure: type[UsageError]) -> Iterator[Scanner]:
    """Shows progress on a terminal. A server's fault is raised as `failure`."""
    plan, bar = request.plan, Bar()
    try:
        with naming_flags():
            if request.args.layout == "by_time":
                plan = replace(plan, settings=plan.settings.by_time())
            outputs = plan.target.topics.values() if plan.target else ()
            Preflight(request.client).require([*plan.source.topics, *outputs])
        yield Scanner(Broker(request.client), plan, bar.draw)
    except (JobError, Interrupted, OSError, FileError, ValueError) as error:
        raise failure(str(error)) from error
    finally:
        bar.clear()
