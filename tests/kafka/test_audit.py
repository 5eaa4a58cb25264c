"""`audit` on histories that the real job wrote, and on copies of them with faults planted."""

import contextlib
import json
import os
import sqlite3
import uuid

import pytest
from confluent_kafka import Producer

from cluster.processes import wait_for
from cluster.traffic import OUTPUTS, Message, Traffic, new_event, now_ms
from dedup_transforms.cli.main import main
from dedup_transforms.kafka.client.broker import Broker, scan
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.prove import spool
from dedup_transforms.kafka.prove.audit import audit as auditing
from tests.flink.steps import events
from tests.kafka.inline import RULES, Inline
from tests.kafka.proving import audit, run

HOUR = 3_600_000
START = now_ms() - 48 * HOUR


@pytest.fixture(autouse=True)
def several_piles(monkeypatch):
    monkeypatch.setattr(auditing, "_PILE_ROWS", 50)
    monkeypatch.setattr(spool, "_HELD_ROWS", 100)


def event(key, time, stamp=None, **more):
    value = json.dumps({"event_id": key, "created_at": START + time, "amount": 1} | more)
    return Message(key.encode(), value.encode(), START + (time if stamp is None else stamp))


def filler(time):
    """Enough to move the watermark there."""
    return [event(uuid.uuid4().hex, time) for _ in range(30)]


class History:
    """What the job made of the batches, which it judged one after another."""

    def __init__(self, kafka, folder, batches, *flags, rules=RULES):
        self.kafka, self.rules = kafka, [*rules, *flags]
        with contextlib.closing(Traffic(kafka, 1)) as traffic:
            sides = {"--keep=latest": "superseded", "--compare=amount": "conflicts"}
            self.rules += [
                f"--{own}-topic={traffic.topic_of(own)}" for flag, own in sides.items() if flag in flags
            ]
            with Inline(folder, traffic, rules=self.rules) as job:
                for batch in batches:
                    job.outputs(batch)
        self.traffic, self.topic, self.flags = traffic, traffic.topic, [*traffic.flags(), *self.rules]
        self.broker = Broker(ClientSettings(kafka.address))
        self.topics = {own: self.read(traffic.topic_of(own)) for own in (*OUTPUTS, "unique-dedup-progress")}

    def read(self, topic):
        fetches = scan(self.broker, {(topic, 0): 0}, self.broker.ends([(topic, 0)]))
        return [record for fetch in fetches for record in fetch.records.elements()]

    def copy(self, config=None, **edits):
        """The flags for a copy of its outputs. Each edit returns an output's new records."""
        name, producer = f"copy-{uuid.uuid4().hex[:8]}", Producer({"bootstrap.servers": self.kafka.address})
        self.kafka.create_topics({f"{name}-{own}": 1 for own in self.topics}, config)
        self.copied = name
        for output, records in self.topics.items():
            for key, value, headers, stamp in edits.get(output, list)(records):
                producer.produce(
                    f"{name}-{output}", value, key, timestamp=stamp, headers=list(map(tuple, headers))
                )
        assert not producer.flush(60)
        return [flag.replace(f"{self.topic}-", f"{name}-") for flag in self.flags]


def findings(report):
    return [
        (own["kind"], own["record"]["topic"].rpartition("-")[2], own["record"]["offset"])
        for own in report["findings"]
    ]


def without(*positions):
    return lambda records: [record for at, record in enumerate(records) if at not in positions]


def bare(records):
    """As release 0.2.0 wrote them."""
    return [
        own._replace(headers=[one for one in own.headers if one.key != "dedup-source"]) for own in records
    ]


def nothing(_):
    return []


@pytest.fixture(scope="module")
def history(kafka, tmp_path_factory):
    """Offsets 0 to 3 are a, b, c and a's retry. 34 and 35 are b's retry and its conflict, five hours on."""
    batches = [
        [event("a", 0), event("b", 0), event("c", 0), event("a", 0), *filler(0)],
        [event("b", 0, 5 * HOUR), event("b", 0, 5 * HOUR, amount=2), *filler(5 * HOUR)],
        [event("a", 0, 6 * HOUR), event("d", 0, 6 * HOUR), event("d", 0, 6 * HOUR, created_at="soon")],
    ]
    return History(kafka, tmp_path_factory.mktemp("audit"), batches, "--compare=amount")


def test_a_clean_history(history):
    assert run("audit", *history.flags) == (
        0,
        "69 records: 63 unique, 2 duplicates, 2 late, 1 conflicts, 1 invalid\n"
        "Clean: every record is in exactly one output, and no key came out twice.\n",
        "",
    )


def test_side_outputs_say_where_they_came_from(history):
    def said(output, name):
        return [dict(record.headers).get(name, b"").decode() for record in history.topics[output]]

    sources = {"duplicates": [3, 34], "conflicts": [35], "late": [66, 67], "invalid": [68]}
    for output, offsets in sources.items():
        assert said(output, "dedup-source") == [f"{history.topic}:0:{offset}" for offset in offsets]
    assert {len(record.headers) for record in history.topics["unique"]} == {1}  # the serial number
    horizon = auditing.show_time((START + 5 * HOUR - 10_000) * 1000)
    assert said("late", "dedup-horizon") == [horizon] * 2


def changed(record):
    return record._replace(value=record.value + b" ")


FAULTS = {
    "a unique record is missing": ({"unique": without(2)}, [("lost", 2)]),
    "so is the original of a duplicate": ({"unique": without(0)}, [("lost", 0), ("lost", 3)]),
    **{
        f"one is missing from {output}": ({output: without(0)}, [("lost", offset)])
        for output, offset in {"duplicates": 3, "conflicts": 35, "late": 66, "invalid": 68}.items()
    },
    "a unique record is there twice": ({"unique": lambda own: [*own, own[2]]}, [("doubled", "unique", 63)]),
    "a late record is there twice": ({"late": lambda own: [*own, own[0]]}, [("doubled", "late", 2)]),
    "an older one is": ({"late": lambda own: bare([*own, own[0]])}, [("doubled", "late", 2)]),
    "nobody sent it": (
        {"unique": lambda own: [*own, own[2]._replace(key=b"x", value=event("x", 0).value)]},
        [("foreign", "unique", 63)],
    ),
    "a byte has changed": (
        {"late": lambda own: [changed(own[0]), own[1]]},
        [("lost", 66), ("foreign", "late", 0)],
    ),
}


@pytest.mark.parametrize(("edits", "expected"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found(history, edits, expected):
    report, source = audit(*history.copy(**edits)), history.topic.rpartition("-")[2]
    assert report["status"] == 1
    assert findings(report) == [own if len(own) == 3 else (own[0], source, own[1]) for own in expected]


def moved_to_unique(history, output, at):
    (record,) = bare([history.topics[output][at]])
    return history.copy(**{output: without(at)}, unique=lambda own: [*own, record])


def test_a_retry_that_was_emitted_is_doubled_though_its_original_is_before_the_period(history):
    flags = moved_to_unique(history, "late", 0)
    done = run("audit", *flags, f"--since={START + 6 * HOUR}")
    unique = f"{history.copied}-unique:0"
    assert done.status == 1
    assert done.out.endswith(
        f"doubled: {unique}:63: its key came out before, at {unique}:0\nNot clean. Records: 1 doubled.\n"
    )
    assert audit(*flags, f"--since={START + HOUR}", f"--until={START + 6 * HOUR}")["status"] == 0


def test_only_a_late_record_that_never_came_out_may_be_recovered_and_only_once(history):
    def recovering(*records):
        def mark(own):
            header = ("dedup-recovered", f"{history.copied}-late:0:0".encode())
            return [*own, *(record._replace(headers=[*record.headers, header]) for record in records)]

        return audit(*history.copy(unique=mark), f"--since={START + 6 * HOUR}")

    retry, new = history.topics["late"]
    assert recovering(new).items() >= {"recovered": 1, "status": 0}.items()
    assert findings(recovering(retry)) == [("doubled", "unique", 63)]
    assert set(findings(recovering(new, new))) == {("doubled", "unique", 64)}
    assert findings(recovering(changed(new))) == [("foreign", "unique", 63)]


def test_a_record_in_two_outputs_is_doubled(history):
    report = audit(*history.copy(unique=lambda own: [*own, *bare(history.topics["late"][1:])]))
    assert findings(report) == [("doubled", "unique", 63)]
    assert report["findings"][0]["other"] == {"topic": history.topic, "partition": 0, "offset": 67}


def test_periods_share_the_records_out_and_originals_may_be_outside(history):
    for flags in (history.flags, [*history.flags, "--duplicates-topic="]):
        first, second = (audit(*flags, f"--{side}={START + HOUR}") for side in ("until", "since"))
        assert [(own["status"], own["records"], own["outputs"]["duplicates"]) for own in (first, second)] == [
            (0, 34, 1),
            (0, 35, 1),
        ]
    assert audit(*history.flags, "--since=1h")["records"] == 0


def test_only_what_is_dropped_may_be_in_no_topic(history):
    dropped = [f"--{name}-topic=" for name in ("duplicates", "late", "invalid", "conflicts")]
    report = audit(*history.flags, *dropped, "--discard=late,invalid,conflicts")
    # The late retry has its original, so it may as well be a duplicate.
    assert (report["status"], report["without_topic"]) == (
        0,
        {"duplicates": 3, "conflicts": 1, "late": 1, "invalid": 1},
    )
    # The horizon never passed this one.
    assert audit(*history.copy(unique=without(62)), *dropped, "--discard=late,invalid,conflicts")["lost"] == 1
    # A conflict is no duplicate, nor a duplicate a conflict.
    assert audit(*history.copy(conflicts=nothing), "--duplicates-topic=")["lost"] == 1
    assert audit(*history.copy(duplicates=nothing), "--conflicts-topic=", "--discard=conflicts")["lost"] == 2


def test_older_records_and_replaced_timestamps_are_no_findings(history):
    older = dict.fromkeys(OUTPUTS, bare)
    assert audit(*history.copy(**older))["status"] == 0
    stamping = {"message.timestamp.type": "LogAppendTime"}
    assert audit(*history.copy(stamping, **older), f"--since={START + HOUR}")["status"] == 0
    assert audit(*history.copy(stamping, unique=without(40)), f"--since={START + HOUR}")["lost"] == 1


def test_a_period_that_retention_has_cut_is_uncertain(history, kafka):
    flags = history.copy()
    kafka.delete_records(f"{history.copied}-unique", 0, 2)
    report = audit(*flags)
    assert (report["status"], report["lost"], report["uncertain"]) == (2, 0, 5)
    assert "retention has cut" in report["doubts"][0]
    # The retries in this period have lost their original, but the next has nothing to do with the cut.
    assert audit(*flags, f"--since={START + HOUR}")["uncertain"] == 2
    assert audit(*flags, f"--since={START + 6 * HOUR}")["status"] == 0


def test_records_that_only_the_job_can_read_leave_it_unsure(history):
    unable = ["--parse=tests.kafka.values:split_fields", "--duplicates-topic=", "--invalid-topic="]
    for flags in (history.flags, moved_to_unique(history, "late", 0)):
        report = audit(*flags, *unable, "--discard=invalid")
        assert (report["status"], report["lost"], report["uncertain"]) == (2, 0, 66)


def test_the_status_outlasts_a_closed_pipe(history):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed, contextlib.redirect_stdout(closed):
        assert main(["audit", *history.copy(unique=without(2))]) == 1


def test_a_trace_tells_each_copys_story(history):
    source, at = f"{history.topic}:0", lambda output: f"{history.topic}-{output}:0"
    copies = [line.split(": ", 1) for line in run("audit", *history.flags, "--trace=a").out.splitlines()]
    assert [own[0].partition(",")[0] for own in copies] == [f"{source}:{offset}" for offset in (0, 3, 66)]
    assert copies[0][1] == f"unique at {at('unique')}:0: it was emitted"
    assert copies[1][1] == f"duplicates at {at('duplicates')}:0: it repeats {at('unique')}:0"
    assert copies[2][1].startswith(f"late at {at('late')}:0: it missed the horizon of 20")
    assert [own["output"] for own in audit(*history.flags, "--duplicates-topic=", "--trace=b")["copies"]] == [
        "unique",
        "duplicates",
        "conflicts",
    ]
    assert "soon" in audit(*history.flags, "--trace=d")["copies"][1]["why"]
    assert run("audit", *history.flags, "--trace=e") == (0, "No record of the period has that key.\n", "")
    report = audit(*history.copy(unique=without(2)), "--trace=c")
    assert (report["status"], report["copies"][0]["why"]) == (1, "nothing accounts for it")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--key=amount"], "other settings"),
        (["--since=soon"], "--since must be"),
        (["--since=1h", "--until=2h"], "before --until"),
        (["--late-topic=absent"], "no topic"),
        (["--trace", "a", "b"], "a word for each part"),
    ],
)
def test_what_it_cant_audit_has_status_2(history, flags, cause):
    done = run("audit", *history.flags, *flags)
    assert (done.status, cause in done.err) == (2, True), done


@pytest.mark.parametrize(("expiry", "emitted"), [("fixed", 3), ("sliding", 2)])
def test_lifetimes(kafka, tmp_path, expiry, emitted):
    batch = [event("a", hours * HOUR) for hours in (0, 2, 4, 6, 20)]
    history = History(kafka, tmp_path, [batch], "--lifetime=3h", f"--expiry={expiry}")
    dropped = [*history.flags, "--duplicates-topic="]
    report = audit(*dropped)
    assert (report["status"], report["outputs"]["unique"]) == (0, emitted)
    assert audit(*dropped, f"--since={START + 5 * HOUR}")["status"] == 0
    assert [
        own[::2] for own in findings(audit(*history.copy(unique=lambda own: own[:-1]), "--duplicates-topic="))
    ] == [("lost", 4)]
    assert audit(*moved_to_unique(history, "duplicates", 0))["doubled"] == emitted - 1


def test_the_latest_version(kafka, tmp_path):
    batch = [
        event("a", 0, v=version, amount=amount)
        for version, amount in [(1, 1), (3, 1), (2, 1), (3, 1), (3, 2), (4, 1)]
    ]
    history = History(kafka, tmp_path, [batch], "--keep=latest", "--order-by=v")
    dropped = ["--duplicates-topic=", "--superseded-topic="]
    assert audit(*history.flags)["status"] == 0
    report = audit(*history.flags, *dropped)
    assert (report["status"], report["without_topic"]) == (0, {"duplicates": 1, "superseded": 1})
    assert audit(*history.copy(unique=without(2)), *dropped)["lost"] == 1
    for output in ("superseded", "duplicates"):
        assert {own[0] for own in findings(audit(*moved_to_unique(history, output, 0)))} == {"doubled"}


def test_beside_the_job_and_ahead_of_it(tmp_path, traffic):
    flags = [*traffic.flags(), *RULES, "--duplicates-topic="]
    assert "no job has run" in run("audit", *flags).err
    with Inline(tmp_path, traffic) as job:
        job.outputs(events())
        with traffic.load(per_second=1000):
            assert [audit(*flags)["findings"] for _ in range(3)] == [[]] * 3
        job.wait_for("all came out", traffic.has_come_out)
        wait_for("the job to have reached all", lambda: audit(*flags)["pending"] == 0)
    traffic.send(events(7))
    report = audit(*flags)
    assert (report["status"], report["records"], report["pending"]) == (0, len(traffic.sent), 7)


def test_exact_copies_restamped_records_and_rows_that_the_table_refused(kafka, tmp_path, traffic):
    kafka.create_topics({(unique := f"{traffic.topic}-short-unique"): 2}, {"retention.ms": str(2 * HOUR)})
    table = [f"--output-db=sqlite:///{tmp_path}/out.db", "--output-table=t", "--column=amount:int"]
    flags = [*traffic.flags(), *RULES, f"--output-topic={unique}", *table]
    old, producer = (
        [event("a", 0), event("b", 0, amount="much")],
        Producer({"bootstrap.servers": kafka.address}),
    )
    for message in old * 3:
        producer.produce(traffic.topic, message.value, message.key, timestamp=message.timestamp)
    producer.flush(60)
    with Inline(tmp_path, traffic, f"--output-topic={unique}", *table) as job:
        job.wait_until_started()
        job.wait_for("it read them", lambda: audit(*flags)["pending"] == 0)
    report = audit(*flags, f"--until={START + 1}")
    assert (report["findings"], report["outputs"]) == (
        [],
        {"unique": 2, "duplicates": 4, "late": 0, "invalid": 0},
    )
    with contextlib.closing(sqlite3.connect(tmp_path / "out.db")) as database:
        assert database.execute("SELECT count(*) FROM t").fetchone() == (1,)


def test_records_from_before_the_job_or_gone_from_the_input_are_uncertain(kafka, tmp_path, traffic):
    traffic.send([new_event(60), new_event(50)], partition=0)
    flags = [*traffic.flags(), "--kafka-key", "--allowed-lateness=1h"]
    with Inline(tmp_path, traffic, "--start-from=latest", rules=flags[-2:]) as job:
        job.wait_until_started()
        job.outputs(sent := events(5), partition=0)
        job.wait_for("it committed", lambda: audit(*flags)["pending"] == 0)
    report = audit(*flags)
    assert (report["status"], report["uncertain"]) == (2, 2)
    assert audit(*flags, f"--since={sent[0].timestamp}")["status"] == 0
    assert len(audit(*flags, f"--trace={sent[0].key.decode()}")["copies"]) == 1
    kafka.delete_records(traffic.topic, 0, 4)
    report = audit(*flags)
    assert (report["status"], report["foreign"], report["uncertain"]) == (2, 0, 2)


def test_the_topic_in_the_key_and_discarded_tombstones(kafka, tmp_path, traffic):
    kafka.create_topics({(other := f"{traffic.topic}-other"): 1})
    rules = [*RULES, "--key-topic", "--discard=tombstones", f"--topic={traffic.topic},{other}"]
    flags, (key, value, stamp, _) = [*traffic.flags(), *rules, "--duplicates-topic="], new_event()
    producer = Producer({"bootstrap.servers": kafka.address})
    for topic, own in [(traffic.topic, value)] * 2 + [(other, value), (other, None)]:
        producer.produce(topic, own, key, timestamp=stamp)
    producer.flush(60)
    with Inline(tmp_path, traffic, rules=rules) as job:
        job.wait_until_started()
        job.wait_for("it read them", lambda: audit(*flags)["pending"] == 0)
    report = audit(*flags)
    assert (report["status"], report["without_topic"]) == (0, {"duplicates": 1, "invalid": 1})
    assert audit(*flags, "--discard=")["lost"] == 1
    assert len(audit(*flags, "--trace", other, key.decode())["copies"]) == 1
    assert "2 unique, 1 duplicates" in run("kafka", *flags, "--dry-run").err
