"""Running the job in this process, as one of any number of replicas, until a signal ends it."""

import gc
import json
import logging
import signal
import threading
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from typing import Any

from dedup_transforms.cli.errors import Failure, UsageError, printable, say
from dedup_transforms.cli.kafka_request import Request
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.settings import cap_warning
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.election import Election
from dedup_transforms.kafka.client.preflight import Preflight
from dedup_transforms.kafka.errors import FailedTrial, Interrupted, JobError
from dedup_transforms.kafka.inline import InlineJob
from dedup_transforms.kafka.protocol.outputs import make_missing
from dedup_transforms.kafka.service.monitor import Monitor
from dedup_transforms.kafka.service.replica import Replica
from dedup_transforms.log import LOGGER


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {printable(record.getMessage())}"


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "message": record.getMessage()}
        return json.dumps(line | getattr(record, "figures", {}))


def run(request: Request) -> int:
    is_json = request.args.log_format == "json"
    tell = partial(LOGGER.info, "%s") if is_json else say
    stop = threading.Event()
    with ExitStack() as restore:

        def finish(number: int, _: Any) -> None:
            stop.set()
            signal.signal(number, signal.SIG_DFL)  # a second one ends it at once, which is safe too

        for number in (signal.SIGINT, signal.SIGTERM):
            restore.callback(signal.signal, number, signal.signal(number, finish))
        handler = logging.StreamHandler()
        handler.setFormatter(_JsonLines() if is_json else _Lines())
        LOGGER.addHandler(handler)
        LOGGER.setLevel(logging.INFO)
        restore.callback(LOGGER.removeHandler, handler)
        try:
            broker = _connect(request, stop)
            for note in request.notes():
                tell(note)
            gc.freeze()  # records' headers set off full collections, which need not search the modules
            _serve(request, broker, stop)
        except UsageError as error:
            if not is_json:
                raise
            LOGGER.error("%s", error)
            return error.status
        tell("The job has ended.")
    return 0


def _connect(request: Request, stop: threading.Event) -> Broker:
    plan = request.plan
    if warning := cap_warning(plan.settings.rules, "--max-keys"):
        LOGGER.warning("%s", warning)
    try:
        preflight = Preflight(request.client)
        preflight.require(plan.source.topics)
        if not request.args.create_topics:
            preflight.require(plan.outputs.topics.values(), ": make it, or give --create-topics")
        broker = Broker(request.client, stop.is_set)
        if request.table:
            request.table.check(plan.outputs, broker)
        if request.args.create_topics:
            make_missing(broker, plan)
    except (ConnectionError, Interrupted) as error:
        raise Failure(str(error)) from error
    except (OSError, ValueError, JobError) as error:
        raise UsageError(str(error)) from error
    return broker


def _serve(request: Request, broker: Broker, stop: threading.Event) -> None:
    plan, target = request.plan, request.plan.outputs
    if request.table:
        insert = replace(request.table, count=lambda name, amount: job.counts.update({name: amount}))
        plan = replace(plan, target=replace(target, insert=insert))
    job: InlineJob = InlineJob(broker, plan, wall_clock, request.args.explain)
    monitor = Monitor(broker, plan, job, wall_clock)
    join = partial(Election, request.client, target.transactional_id(0), target.progress)
    replica = Replica(broker, plan, job, monitor, join, wall_clock)
    with ExitStack() as stack:
        if address := request.args.http:
            from dedup_transforms.kafka.service.web import serving  # slow to import

            try:
                stack.enter_context(serving(address[0], address[1], monitor))
            except (OSError, UnicodeError) as error:
                raise UsageError(
                    f"--http can't listen on port {address[1]} of {address[0]}: {error}"
                ) from error
        stack.enter_context(monitor.running())
        try:
            replica.run(stop)
        except (JobError, ValueError) as error:
            is_a_setting = isinstance(error, FailedTrial) or not replica.has_started
            raise (UsageError if is_a_setting else Failure)(str(error)) from error
    monitor.report("ended")
