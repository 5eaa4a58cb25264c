import random
import tracemalloc

import numpy as np
import pytest

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.keys import encode_key, fingerprint
from dedup_transforms.core.rules.latest import LatestLedger, decode_entries
from dedup_transforms.core.rules.ledger import make_rows
from dedup_transforms.core.rules.rules import Rules, Verdict
from tests.core.records.test_versions import encode_parts

RULES = Rules(compares=True)


def pack(records):
    """Records are (key, time, version, payload). Every third version is too long for a row."""
    keys, times, versions, payloads = zip(*records, strict=True)
    rows = make_rows(b"".join(fingerprint(encode_key(key)) for key in keys), times, payloads)
    return rows, [encode_parts([version, "x" * (1 if version % 3 else 40)]) for version in versions]


def judge(ledger, records, horizons=NEVER):
    rows, versions = pack(records)
    return ledger.judge(rows, horizons, versions)


def held(ledger):
    return sorted(entry for chunk in ledger.parts() for entry in decode_entries(chunk))


def by_the_book(records, horizons):
    memory = {}
    for (key, time, version, payload), horizon in zip(records, horizons, strict=True):
        memory = {key: kept for key, kept in memory.items() if kept[0] >= horizon}
        if time < horizon:
            yield "late"
            continue
        until, top, emitted = memory.get(key, (time, -1, None))
        memory[key] = (max(until, time), *((version, payload) if version > top else (top, emitted)))
        same = "duplicates" if payload == emitted else "conflicts"
        yield "unique" if version > top else "superseded" if version < top else same


@pytest.mark.parametrize("seed", range(20))
def test_packs_of_any_size_follow_the_rule_and_the_changes_rebuild_the_ledger(seed):
    rng = random.Random(seed)
    records = [
        (rng.randrange(12), at // 4 + rng.randrange(8), rng.randrange(6), rng.randrange(1, 3))
        for at in range(300)
    ]
    horizons = [at // 4 + 2 for at in range(300)]
    ledger, log, outputs, start = LatestLedger(RULES), [], [], 0
    while start < len(records):
        part = slice(start, start := start + rng.randrange(1, 40))
        verdicts, changes, _ = judge(ledger, records[part], np.array(horizons[part]))
        outputs += [Verdict(verdict).output for verdict in verdicts]
        log.append(changes)
        rng.shuffle(log)
        rebuilt = LatestLedger(RULES)
        rebuilt.apply(log, ledger.floor)
        assert held(rebuilt) == held(ledger)
    assert outputs == list(by_the_book(records, horizons))
    assert len(set(outputs)) == 5
    ledger.forget(1000)
    assert (len(ledger), ledger.nbytes) == (0, LatestLedger(RULES).nbytes)


def test_an_older_version_of_a_forgotten_key_is_late_even_with_no_watermark():
    ledger = LatestLedger(RULES)
    judge(ledger, [("a", 10, 2, 0)])
    assert (ledger.next_deadline(), ledger.forget(10), ledger.forget(11)) == (11, 0, 1)
    assert judge(ledger, [("a", 10, 1, 0)]).verdicts.tolist() == [Verdict.LATE]


def test_seeds_leave_the_highest_version_and_the_latest_time():
    ledger, seeds = LatestLedger(RULES), pack([("a", 3, 6, 7), ("a", 9, 1, 0), ("b", 4, 1, 0)])
    ledger.apply([ledger.encode(*seeds)], 3)
    ledger.forget(5)
    (entry,) = held(ledger)
    assert entry[1:] == (9, 7, seeds[1][0])
    ledger.apply([ledger.encode(*seeds)], 5)
    assert (ledger.floor, held(ledger)) == (5, [entry])


def test_entries_are_read_without_a_copy_of_them_all(monkeypatch):
    monkeypatch.setattr("dedup_transforms.core.rules.table._CHUNK", 256)
    ledger = LatestLedger(RULES)
    judge(ledger, [(key, 0, 1, 0) for key in range(20_000)])
    tracemalloc.start()
    count = sum(len(decode_entries(part)) for part in ledger.parts())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 20_000
    assert peak < ledger.nbytes / 4


def test_an_entry_that_was_stored_with_no_digest_matches_any_payload():
    ledger = LatestLedger(RULES)
    verdicts = judge(ledger, [("a", 1, 1, 0), ("a", 1, 1, 7), ("a", 1, 2, 7), ("a", 1, 2, 8)]).verdicts
    assert verdicts.tolist() == [Verdict.UNIQUE, Verdict.DUPLICATES, Verdict.UNIQUE, Verdict.CONFLICTS]
