"""Running the exactly-once job in this process, until a signal ends it."""

import logging
import signal
import threading
from contextlib import ExitStack
from typing import Any, Final

from dedup_transforms.cli.errors import UsageError, printable, say
from dedup_transforms.cli.kafka_request import Request
from dedup_transforms.cli.options import naming_flags
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.settings import Settings, cap_warning
from dedup_transforms.kafka.broker import Broker
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.inline import InlineJob
from dedup_transforms.kafka.preflight import Preflight
from dedup_transforms.kafka.reader import Source
from dedup_transforms.kafka.settings import ClientSettings
from dedup_transforms.kafka.table import TableInsert
from dedup_transforms.kafka.writer import Target
from dedup_transforms.log import LOGGER
from dedup_transforms.sql.writer import SqlWriter

_ONLY_FOR_SHARDS: Final = ("layout", "resolution", "shards", "explain")
_PAUSE_SECONDS: Final = 1


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {printable(record.getMessage())}"


def run(request: Request) -> int:
    stop = threading.Event()
    with ExitStack() as restore:

        def finish(number: int, _: Any) -> None:
            stop.set()
            signal.signal(number, signal.SIG_DFL)  # a second one ends it at once, which is safe too

        for number in (signal.SIGINT, signal.SIGTERM):
            restore.callback(signal.signal, number, signal.signal(number, finish))
        handler = logging.StreamHandler()
        handler.setFormatter(_Lines())
        LOGGER.addHandler(handler)
        LOGGER.setLevel(logging.INFO)
        restore.callback(LOGGER.removeHandler, handler)

        job = _build(request)
        for note in request.notes():
            say(note)
        while not stop.is_set():
            try:
                job.run(stop.is_set)
            except (Interrupted, ConnectionError) as error:
                LOGGER.warning("%s. Starting again from the last commit.", error)
                stop.wait(_PAUSE_SECONDS)
            except (JobError, ValueError) as error:
                raise UsageError(str(error)) from error
    say("The job has ended.")
    return 0


def _build(request: Request) -> InlineJob:
    args = request.args
    with naming_flags():
        rules = {name: value for name, value in request.settings.items() if name not in _ONLY_FOR_SHARDS}
        criteria = Settings.of(**rules, keeps_latest=request.keeps_latest)
        seen_since = criteria.read_seen_since(args.seen_since, wall_clock())
        if warning := cap_warning(criteria.rules, "--max-keys"):
            LOGGER.warning("%s", warning)
        table = SqlWriter(**request.table) if request.table else None
        settings = ClientSettings(args.bootstrap_servers, request.config)
        group_id = args.group_id or settings.group_id
        source = Source.from_settings(request.inputs, group_id, args.start_from, args.allow_lost_input)
    try:
        Preflight(settings).require([*source.topics, *request.topics.values()])
        broker = Broker(settings)
        if table:
            table.check()
    except (OSError, ValueError, JobError) as error:
        raise UsageError(str(error)) from error
    target = Target(request.topics, seen_since, TableInsert(table) if table else None)
    return InlineJob(broker, source, target, criteria, wall_clock, args.explain)
