"""Building pipelines with the Python reader and writer. tests/flink runs them."""

import re

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions

from cluster.flink import ROOT
from dedup_transforms import DeduplicateEvents, KeepLatest, ReadKafka, WriteKafkaOnce
from dedup_transforms.kafka.beam.pipeline import feed_giving

SERVERS = "127.0.0.1:9"


def read(*flags):
    return beam.Pipeline("FlinkRunner", PipelineOptions(["--streaming", *flags])) | "Read" >> ReadKafka(
        SERVERS, "in"
    )


def deduplicate(records):
    return records | "Deduplicate" >> DeduplicateEvents("id", "t", 10, parse=ReadKafka.parse_json)


def test_the_guides_example_writes_every_output_that_it_must():
    page = (ROOT / "docs/guides/kafka.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"<!-- needs: kafka -->\n```python\n(.*?)```", page, re.DOTALL)
    pipeline = beam.Pipeline("FlinkRunner", PipelineOptions(["--streaming"]))
    exec(example, names := {**globals(), "pipeline": pipeline, "servers": SERVERS})
    out = names["out"]
    assert all(feed_giving(out.unique).keep(output) for output in (out.unique, out.late, out.invalid))


@pytest.mark.parametrize(
    "outputs",
    [
        read,
        lambda: deduplicate(read()).unique,
        lambda: {"unique": deduplicate(read()).unique},
        lambda: deduplicate(read() | beam.Filter(bool)),
        lambda: (out := deduplicate(read())) | {"unique": out.unique | beam.Filter(bool)},
    ],
)
def test_the_writer_refuses_other_input(outputs):
    with pytest.raises(ValueError, match="takes all the outputs"):
        WriteKafkaOnce(SERVERS, "out").expand(outputs())


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: deduplicate(read()) | WriteKafkaOnce(SERVERS, "in"), "is the input"),
        (lambda: WriteKafkaOnce(SERVERS, "out", late="out"), "is for unique records"),
        (lambda: deduplicate(read()) | WriteKafkaOnce("127.0.0.1:10", "out"), "must be the reader's"),
        (lambda: deduplicate(read()) | WriteKafkaOnce(SERVERS, "out", superseded="old"), "not an output"),
        (lambda: ReadKafka(SERVERS, []), "topics must be"),
        (lambda: ReadKafka(SERVERS, "in", start_from="now"), "start_from must be"),
        (lambda: read("--allow_non_restored_state"), "second ReadKafka"),
        (lambda: deduplicate(read("--unaligned_checkpoint_enabled")), "between ReadKafka's batches"),
    ],
)
def test_what_cannot_work_is_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_the_latest_records_go_to_the_unique_topic():
    records = read()
    out = records | KeepLatest("id", "t", 10, order_by="v", parse=ReadKafka.parse_json)
    out | WriteKafkaOnce(SERVERS, "out", superseded="old")
    assert list(out) == ["latest", "superseded", "duplicates", "conflicts", "late", "invalid"]
    assert feed_giving(out.latest)._topics == {out.latest.tag: "out", out.superseded.tag: "old"}


def test_flink_gets_the_options_that_the_guarantee_needs():
    options = deduplicate(read()).unique.pipeline.options.get_all_options()
    names = ("finish_bundle_before_checkpointing", "checkpointing_interval", "operator_chaining")
    assert [options[name] for name in names] == ["true", "10000", "false"]


@pytest.mark.parametrize("has_more_steps", [False, True])
def test_the_names_that_a_savepoint_depends_on(has_more_steps):
    records = read()
    if has_more_steps:
        records | beam.Map(print)
    deduplicate(records) | WriteKafkaOnce(SERVERS, "out")
    parts = records.pipeline.to_runner_api().components
    inputs = {
        step.unique_name: (step_id, [parts.pcollections[own].unique_name for own in step.inputs.values()])
        for step_id, step in parts.transforms.items()
        if step_id.startswith("dedup_transforms_")
    }
    assert inputs == {
        "Read/Read/Batches": ("dedup_transforms_766cae4d8279cb10", ["10Read/Start.None"]),
        "Deduplicate/Read in parallel/Batches": (
            "dedup_transforms_0a591acbd9eadfcf",
            ["17Read/Read/Batches.ticks"],
        ),
        "Deduplicate/Sequence/Batches": (
            "dedup_transforms_1d63665a1aff7b83",
            ["25Deduplicate/Gather shares.None"],
        ),
        "Deduplicate/Judge/ParDo(JudgeShard)": (
            "dedup_transforms_4f92482f6f960edf",
            ["17Read/Read/Batches.packs"],
        ),
        "Deduplicate/Settle/Batches": (
            "dedup_transforms_dfd7052799b61ef3",
            ["26Deduplicate/Gather at desk.None"],
        ),
    }
