import random

import numpy as np
import pytest

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.keys import encode_key, fingerprint
from dedup_transforms.core.rules.first import FirstLedger, running_maximum
from dedup_transforms.core.rules.ledger import make_rows
from dedup_transforms.core.rules.rules import Rules, Verdict
from dedup_transforms.core.rules.seen import SeenSet
from dedup_transforms.core.rules.table import TIME, MarkTable, prefixes
from tests.model import Model, disordered_records

SEEDS = range(40)
REPEATS = {Verdict.DUPLICATES, Verdict.CONFLICTS}
SETTINGS = {
    "plain": {},
    "compare": {"compares": True},
    "fixed": {"lifetime": 7},
    "sliding": {"lifetime": 7, "sliding": True},
    "fixed, compare": {"lifetime": 7, "compares": True},
    "sliding, compare": {"lifetime": 7, "sliding": True, "compares": True},
    "cap": {"max_keys": 6},
    "cap of one": {"max_keys": 1},
    "cap, fixed, compare": {"max_keys": 9, "lifetime": 7, "compares": True},
}


def stream(rng, rules):
    """Records, each with the horizon that a file would give it."""
    watermark = NEVER
    for key, time, payload in disordered_records(rng, 250):
        yield key, time, rules.horizon(watermark), payload * rules.compares
        watermark = max(watermark, time)


def rows_of(records, rules, alike=False):
    keys, times, _, payloads = zip(*records, strict=True)
    prints = [fingerprint(encode_key(key)) for key in keys]
    if alike:  # few distinct prefixes, so that the table's index keeps finding other keys' rows
        prints = [each[:4] + bytes([each[4] % 3, 0, 0, 0]) + each[8:] for each in prints]
    return make_rows(b"".join(prints), times, payloads if rules.compares else None)


def judge_in_packs(rng, rules, records):
    """Judges in packs of any size, and now and then rebuilds the ledger from its log."""
    ledger, log, outputs, alike = FirstLedger(rules), [], [], rng.random() < 0.3
    while len(outputs) < len(records):
        pack = records[len(outputs) :][: rng.choice([1, 2, 7, 60])]
        verdicts, changes, _ = ledger.judge(rows_of(pack, rules, alike), np.array([r[2] for r in pack]))
        outputs += [Verdict(verdict).output for verdict in verdicts]
        log.append(changes)
        assert rules.max_keys is None or len(ledger) <= rules.max_keys
        if rng.random() < 0.3:
            rebuilt = FirstLedger(rules)
            rebuilt.apply(rng.sample(log * 2, 2 * len(log)), ledger.floor)  # in any order, and twice
            if not rules.sliding:  # where the order decides which marks their neighbours cover
                assert sorted(rebuilt.rows().tolist()) == sorted(ledger.rows().tolist())
            ledger = rebuilt
    return ledger, outputs


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_seen_set_and_ledger_follow_the_model(settings):
    met = set()
    for seed in SEEDS:
        rng = random.Random(seed)
        rules = Rules(rng.choice([0, 5, 40]), **settings)
        records = list(stream(rng, rules))
        model, seen = (
            Model(rules.lifetime, rules.sliding, rules.max_keys),
            SeenSet(rules, room=rules.max_keys),
        )
        expected = [model.judge(*record) for record in records]

        assert [seen.judge(*record).output for record in records] == expected, seed
        ledger, outputs = judge_in_packs(rng, rules, records)
        assert outputs == expected, seed
        if not rules.sliding:  # which drops the marks that its neighbours cover
            assert len(ledger) == len(model.held), seed
            assert ledger.floor == max(model.floor, NEVER), seed
        met.update(expected)
    assert met == {"unique", "duplicates", "late", *["conflicts"] * rules.compares}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_repeat_is_given_the_time_of_an_earlier_arrival_that_it_matches(settings):
    for seed in range(5):
        rules = Rules(40, **settings)
        records, ledger, held = list(stream(random.Random(seed), rules)), FirstLedger(rules), []
        verdicts = []
        for at in range(0, 250, 25):
            pack = records[at : at + 25]
            horizons = np.array([record[2] for record in pack])
            judged = ledger.judge(rows_of(pack, rules), horizons, explains=True)
            verdicts += judged.verdicts.tolist()
            held += judged.held_times.tolist()
        counted = {Verdict.UNIQUE} | (set() if rules.lifetime and not rules.sliding else REPEATS)
        for at, (key, time, _, _) in enumerate(records):
            if verdicts[at] in REPEATS:
                earlier = [
                    r[1] for r, v in zip(records[:at], verdicts, strict=False) if r[0] == key and v in counted
                ]
                assert held[at] in earlier
                assert abs(held[at] - time) < rules.lifetime if rules.lifetime else held[at] == max(earlier)


def test_a_capped_sliding_ledger_does_not_depend_on_pack_sizes():
    for seed in SEEDS:
        rng = random.Random(seed)
        rules = Rules(20, lifetime=7, sliding=True, max_keys=8)
        records = list(stream(rng, rules))
        seen = SeenSet(rules, room=8)
        assert judge_in_packs(rng, rules, records)[1] == [seen.judge(*r).output for r in records], seed


def test_a_lowered_cap_forgets_the_oldest_and_calls_their_retries_late():
    records = [(key, key, NEVER, 0) for key in range(10)]
    full = FirstLedger(Rules())
    full.judge(rows_of(records, Rules()), NEVER)
    capped = FirstLedger(Rules(max_keys=3))
    capped.apply(full.parts(), full.floor)
    verdicts = capped.judge(rows_of(records, Rules()), NEVER).verdicts
    assert verdicts.tolist() == [Verdict.LATE] * 7 + [Verdict.DUPLICATES] * 3
    assert capped.evicted == 7


@pytest.mark.parametrize("rules", [Rules(10**6), Rules(10**6, lifetime=1000, sliding=True)])
def test_a_busy_key_keeps_few_marks(rules):
    seen = SeenSet(rules)
    for time in range(5000):
        seen.judge("hot", time, NEVER)
    assert len(seen) <= 6
    assert len(seen._deadlines) < 100


@pytest.mark.parametrize("sliding", [False, True])
def test_a_hot_key_lends_only_the_marks_near_its_records(monkeypatch, sliding):
    rules = Rules(20_000, lifetime=5, sliding=sliding)
    ledger, seen, lent = FirstLedger(rules), SeenSet(rules), []
    lend = FirstLedger._judge_in_turn
    monkeypatch.setattr(FirstLedger, "_judge_in_turn", lambda *args: lent.append(len(args[3])) or lend(*args))
    rng = np.random.default_rng(0)
    for start in range(0, 50_000, 1000):
        times, horizon = start + rng.integers(-300, 1000, 100), start - rules.lateness
        verdicts = ledger.judge(make_rows(b"k" * 1600, times), horizon).verdicts
        assert verdicts.tolist() == [seen.judge("k", time, horizon) for time in times.tolist()]
    assert sorted(ledger.rows()[:, TIME].tolist()) == [time for _, (time, _) in seen]
    assert max(lent) < 60 < 1000 < len(ledger) == len(seen)
    seen.remove("k")
    assert len(seen) == 0


def test_a_table_holds_what_a_list_would(monkeypatch):
    monkeypatch.setattr("dedup_transforms.core.rules.table._CHUNK", 300)
    rng, table, held = np.random.default_rng(0), MarkTable(3), np.empty((0, 3), np.int64)
    keys = rng.integers(-(2**63), 2**63, 3000)
    for now in range(0, 2000, 20):
        count = rng.choice([0, 5, 800])
        highs = np.r_[rng.choice(keys, count), keys[:1].repeat(10)]  # one of the chains grows long
        rows = np.c_[highs, rng.integers(0, 2**62, count + 10), now + rng.integers(0, 400, count + 10)]
        table.add(rows)
        held = np.r_[held, rows]
        for rank in (1, 50, 10**6):
            assert table.oldest_time(rank) == np.sort(held[:, TIME])[:rank][-1]
        if rng.random() < 0.5:
            wanted = np.unique(prefixes(held[rng.integers(0, len(held), 200)]))
            taken, gone = table.take_matching(wanted), np.isin(prefixes(held), wanted)
        else:
            time = now + rng.choice([0, 0, 0, 350])
            taken, gone = table.take_until(time), held[:, TIME] <= time
        assert sorted(taken.tolist()) == sorted(held[gone].tolist())
        held = held[~gone]
        assert sorted(table.rows().tolist()) == sorted(held.tolist())


def test_memory_stays_under_48_bytes_a_key_as_keys_come_and_go():
    rng, ledger = np.random.default_rng(0), FirstLedger(Rules())
    for start in range(0, 100_000, 500):
        ledger.judge(make_rows(rng.bytes(16 * 500), start + rng.integers(0, 2000, 500)), start - 20_000)
        assert ledger.nbytes <= 48 * len(ledger)
    assert 19_000 < len(ledger) < 23_000


@pytest.mark.parametrize("expected", [10, 1000, 50_000])
def test_a_wrong_count_of_expected_marks_changes_no_verdict_and_keeps_no_memory(expected):
    rows, ledger = np.random.default_rng(0).integers(0, 2**62, (2000, 3)), FirstLedger(Rules())
    ledger.expect(expected)
    ledger.apply(map(ledger.encode, np.split(rows[:1000], 10)))
    ledger.expect(0)
    assert (
        ledger.judge(rows, NEVER).verdicts.tolist() == [Verdict.DUPLICATES] * 1000 + [Verdict.UNIQUE] * 1000
    )
    assert ledger.nbytes < 48 * len(ledger)


@pytest.mark.parametrize("scale", [1, 2**58])
def test_a_running_maximum_starts_afresh_however_far_apart_the_times_are(scale):
    times, is_first = np.array([5, -7, 9, -9, -3, -4, 2]), np.array([1, 0, 0, 1, 0, 0, 1], np.bool_)
    assert (running_maximum(times * scale, is_first) // scale).tolist() == [5, 5, 9, -9, -3, -3, 2]


def test_keys_that_differ_only_in_their_second_half_are_told_apart():
    rows = make_rows(b"".join(bytes(15) + bytes([key]) for key in (1, 2, 1, 3, 2)), 0)
    outputs = [Verdict(verdict).output for verdict in FirstLedger(Rules()).judge(rows, NEVER).verdicts]
    assert outputs == ["unique", "unique", "duplicates", "unique", "duplicates"]


@pytest.mark.parametrize("rules", [Rules(), Rules(compares=True)])
def test_the_changes_hold_an_emitted_record_that_its_own_batch_renewed(rules):
    ledger = FirstLedger(rules)
    changes = ledger.judge(rows_of([("a", 5, 0, 0), ("a", 7, 0, 0)], rules), NEVER).changes
    assert sorted(ledger.decode(changes)[0][:, TIME].tolist()) == [5, 7]
