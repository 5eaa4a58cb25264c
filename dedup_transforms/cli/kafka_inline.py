"""Running the job in this process, until a signal ends it."""

import logging
import signal
import threading
from contextlib import ExitStack
from typing import Any, Final

from dedup_transforms.cli.errors import Failure, UsageError, printable, say
from dedup_transforms.cli.kafka_request import Request
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.settings import cap_warning
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.preflight import Preflight
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.inline import InlineJob
from dedup_transforms.log import LOGGER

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
                raise (Failure if job.has_started else UsageError)(str(error)) from error
    say("The job has ended.")
    return 0


def _build(request: Request) -> InlineJob:
    plan = request.plan
    if warning := cap_warning(plan.settings.rules, "--max-keys"):
        LOGGER.warning("%s", warning)
    try:
        Preflight(request.client).require([*plan.source.topics, *plan.outputs.topics.values()])
        broker = Broker(request.client)
        if request.table:
            request.table.writer.check()
    except ConnectionError as error:
        raise Failure(str(error)) from error
    except (OSError, ValueError, JobError) as error:
        raise UsageError(str(error)) from error
    return InlineJob(broker, plan, wall_clock, request.args.explain)
