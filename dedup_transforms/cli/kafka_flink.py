"""Building the Kafka job for Flink, submitting it, and waiting for it."""

import inspect
import logging
from dataclasses import replace
from typing import Any, Final

from dedup_transforms.cli.errors import Failure, UsageError, quiet_libraries, say
from dedup_transforms.cli.kafka_request import Request
from dedup_transforms.cli.options import naming_flags
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol.outputs import make_missing

with quiet_libraries():
    from dedup_transforms import DeduplicateEvents, KafkaJob, KeepLatest
    from dedup_transforms.beam.runtime.reporting import count
    from dedup_transforms.kafka.beam.pipeline import Writing, feed_giving

_OTHER_STEPS: Final = (
    "the savepoint holds the state of a step that this job lacks. If it was written with --layout per_key or"
    " by_time, or another --keep, put that back, or start without it. If it is from the job on Beam's Java"
    " connector, which ran without --exactly-once, pipelines/beam_connector.py restores it. To move to this"
    " job, stop that one and start with no savepoint: it then takes over the keys from the unique topic"
)


def run(request: Request) -> int:
    for handler in logging.getLogger().handlers:  # Importing Beam has made one.
        handler.setFormatter(logging.Formatter("%(message)s"))
    pipeline = _build(request)
    for note in request.notes():
        say(note)
    try:
        result = pipeline.run()
    except JobError as error:
        raise UsageError(str(error)) from error
    except Exception as error:
        raise Failure(f"the job could not be submitted: {_last_line(error)}") from error
    say("The job is submitted. Flink's dashboard shows any failure that it restarts from.")
    if any(flag.startswith("--savepoint_path") for flag in request.beam_args):
        say("Check there that it takes a checkpoint: a refused restore is such a failure.")
    try:
        result.wait_until_finish()
    except Exception as error:
        if "Cannot map checkpoint/savepoint state" in str(error):  # Flink names the step by a hash.
            say(f"dedup-transforms: {_OTHER_STEPS}")
            return 1
        if "JobCancellationException" not in str(error):  # Beam reports a cancelled job as failed
            say(f"dedup-transforms: {_last_line(error)}")
            return 1
    say("The job has ended.")
    return 0


def _build(request: Request) -> Any:
    args, source, topics = request.args, request.plan.source, request.plan.outputs.topics
    kind = KeepLatest if args.keep == "latest" else DeduplicateEvents
    given = request.arguments | {
        name: getattr(args, name) for name in ("layout", "resolution", "shards", "explain")
    }
    with naming_flags():
        # The request has made sure that nothing is dropped unasked, and that what is left out is not set.
        own = {name: given[name] for name in inspect.signature(kind).parameters if name in given}
        deduplicate = kind(**own, discard=["late", "invalid", "conflicts"])
        insert = request.table and replace(request.table, count=count)
        target = request.plan.outputs
        writing = Writing(
            args.seen_since,
            args.lanes,
            args.allow_lost_output,
            insert,
            target.discards_tombstones,
            target.has_trial,
        )
    try:
        job = KafkaJob(args.bootstrap_servers, request.beam_args, config=request.config)
        if args.create_topics:
            make_missing(Broker(request.client), request.plan)
        job.require_topics(*source.topics, *topics.values())
        if request.table:  # or a wrong one would show only as a job that restarts for ever
            request.table.check(target, Broker(request.client) if job.can_log_in else None)
        records = job.read(
            source.topics,
            group_id=source.group_id,
            start_from=source.start_from,
            allow_lost_input=source.allow_lost_input,
        )
        if (feed := feed_giving((records | "Deduplicate" >> deduplicate)["late"])) is None:
            raise UsageError("the job runs on Flink, on Prism, or with --runner inline")
    except ConnectionError as error:
        raise Failure(_last_line(error)) from error
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(_last_line(error)) from error
    with naming_flags():
        for output, topic in topics.items():
            feed.add_topic(output, topic)
        feed.write(writing, job.can_log_in)
    return job.pipeline


def _last_line(error: Exception) -> str:
    """Beam's errors end in their cause, after any Java stack."""
    details = error.details() if hasattr(error, "details") else str(error)  # gRPC's errors have the first
    return (details or type(error).__name__).strip().splitlines()[-1].strip()
