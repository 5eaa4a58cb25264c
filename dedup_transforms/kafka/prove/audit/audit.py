"""An audit of the input records whose Kafka timestamps are in a period. Rows wait on disk between its steps:

1. By content, each record of an output is paired with one of the input: by its source if it names one, and
   else by its timestamp. One that is left over is doubled, or foreign.
2. By key, no two records of the unique topic may be copies, and a repeat needs its original there. An input
   record that is in no topic, and that no dropped output could have taken, is lost.

It first reads only what the period needs. Before it calls a record lost, it reads the *whole* of each topic.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import product
from typing import Final

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import LATEST, NEVER, show_time
from dedup_transforms.kafka.client.batch import Offsets
from dedup_transforms.kafka.protocol.reading import read_records
from dedup_transforms.kafka.prove.audit.checks import Way, find_doubles, find_originals, have_company, pair
from dedup_transforms.kafka.prove.audit.report import UNCERTAIN, Report
from dedup_transforms.kafka.prove.audit.topics import ELSEWHERE, Topics
from dedup_transforms.kafka.prove.scanner import NOWHERE, Chunk, Numbers
from dedup_transforms.kafka.prove.spool import Spool, Table, fill, row_type

_PILE_ROWS: Final = 500_000
_ODD: Final = 0x61C8864680B583EB
"""Spreads neighbouring numbers over all 64 bits."""
_OUTPUT_ROW: Final = np.dtype([(name, np.int64) for name in ("content", "stamp", "spot", "out", "ways")])
# Beside the ways of a row:
EMITTED: Final = 64
"""It stands for a record of the unique topic."""
RECOVERED: Final = 128
FROM_OUTPUT: Final = 256
"""It was read from an output, so it is no record of the input."""
NO_KEY: Final = 512
_TOMBSTONE: Final = 1024

Mask = NDArray[np.bool_]


def audit(topics: Topics, since: int, until: int) -> Report:
    report = Audit(topics, since, until, is_whole=not topics.keep_stamps).run()
    if topics.keep_stamps and report.counts["lost"] + report.counts[UNCERTAIN]:
        return Audit(topics, since, until, is_whole=True).run()
    return report


class Audit:
    """A row's `spot` is in the input, and its `out` in an output."""

    def __init__(self, topics: Topics, since: int, until: int, is_whole: bool) -> None:
        self._topics, self._scanner, self._settings = topics, topics.scanner, topics.settings
        self._since, self._until, self._is_whole = since, until, is_whole
        self._row = row_type(topics.settings, *_OUTPUT_ROW.names or ())
        rules, ahead = topics.settings.rules, topics.settings.times.max_future
        self._margin = 2 * rules.lateness + (rules.lifetime or 0)
        """How long before a copy its original is to be expected."""
        self._ahead = LATEST if ahead is None else ahead
        self._starts = {
            name: self._scanner.starts(ends, NEVER if is_whole else since)
            for name, ends in topics.ends.items()
        }
        sizes = (
            end - self._starts[name][part] for name, ends in topics.ends.items() for part, end in ends.items()
        )
        self._piles = min(sum(sizes) // (2 * _PILE_ROWS) + 1, 2**16)
        self._oldest = since
        """The earliest event time near which an original is to be looked for."""
        self._misreads = False
        """Whether the job has judged a record that the audit can't read."""
        self.report = Report()

    def run(self) -> Report:
        topics, on_progress = self._topics, self._scanner.on_progress
        with closing(Spool(self._row)) as by_key:
            with closing(Spool(self._row)) as inputs, closing(Spool(_OUTPUT_ROW)) as outputs:
                for name, ends in topics.ends.items():
                    for chunk in self._read(self._starts[name], ends):
                        if name in topics.inputs:
                            self._add(inputs, self._input_rows(chunk), "content")
                        else:
                            self._add(outputs, self._output_rows(chunk, name, by_key), "content")
                for pile in range(self._piles):
                    on_progress("pairing the outputs with the input", pile / self._piles)
                    self._add_keys(by_key, self._pair(inputs.pile(pile), outputs.pile(pile)))
            ends = self._starts[topics.unique]
            earlier = self._scanner.starts(ends, max(self._oldest, 0) - self._margin - self._ahead)
            for chunk in self._read(earlier, ends):
                self._output_rows(chunk, topics.unique, by_key)
            for pile in range(self._piles):
                on_progress("checking the keys", pile / self._piles)
                self._check_keys(by_key.pile(pile))
        for name in topics.ends:
            if topics.cuts[name] != NEVER and (cut := topics.expired(name)) >= self._since:
                self.report.doubts.append(
                    f"retention has cut {brief(name)}: give a --since after {show_time(cut)}"
                )
        return self.report

    def _read(self, starts: Offsets, ends: Offsets) -> Iterator[Chunk]:
        return self._scanner.read(starts, ends)

    def _add(self, spool: Spool, rows: Table, by: str) -> None:
        spool.add(rows, rows[by] % self._piles)

    def _add_keys(self, by_key: Spool, rows: Table) -> None:
        counted = _are_on_time(rows) & self._in_period(rows["stamp"])
        self._oldest = int(rows["time"].min(initial=self._oldest, where=counted))
        self._add(by_key, rows, "high")

    def _in_period(self, stamps: Numbers) -> Mask:
        return (stamps >= self._since) & (stamps < self._until)

    def _input_rows(self, chunk: Chunk) -> Table:
        """Their ways are all that they could have taken, going by each record alone."""
        topics = self._topics
        contents, stamps, _, _ = topics.identify(chunk.records)
        chosen = self._in_period(stamps) | self._is_whole
        rows = self._with_keys(chunk := chunk.take(chosen), contents[chosen], stamps[chosen])
        rows["spot"], rows["out"] = chunk.spots, NOWHERE
        could_be_late = (rows["time"] < topics.floor) | (self._settings.rules.max_keys is not None)
        was_ahead = rows["time"] - self._ahead > np.minimum(rows["stamp"], topics.now)
        ways = Way.REPEATS | could_be_late * Way.LATE | was_ahead * Way.INVALID
        rows["ways"] = np.where(rows["ways"], Way.INVALID | NO_KEY, ways)
        if topics.drops_tombstones:
            are_tombstones = np.array([value is None for value in chunk.records.values], np.bool_)
            rows["ways"][are_tombstones & (rows["ways"] & NO_KEY != 0)] |= _TOMBSTONE
        return rows

    def _output_rows(self, chunk: Chunk, topic: str, by_key: Spool) -> Table:
        """A record's key is that of its input. One that may have none goes to `by_key` with its own."""
        rows, ways = np.empty(len(chunk.spots), _OUTPUT_ROW), self._topics.ways[topic]
        rows["content"], rows["stamp"], rows["spot"], recovered = self._topics.identify(chunk.records)
        rows["out"], rows["ways"] = chunk.spots, ways
        rows["ways"][recovered] |= RECOVERED
        is_recovered, is_paired = rows["ways"] != ways, self._in_period(rows["stamp"]) | self._is_whole
        stands_alone = is_recovered & is_paired & bool(ways & Way.REPEATS)
        if ways == Way.UNIQUE:
            rows["spot"][~is_recovered] = NOWHERE  # any source is one that an earlier job gave it
            stands_alone = is_recovered | ~is_paired | self._is_whole
        is_ours = rows["spot"] != ELSEWHERE
        if (stands_alone := stands_alone & (is_ours | (ways == Way.UNIQUE))).any():
            alone = rows[stands_alone]
            own = self._with_keys(chunk.take(stands_alone), alone["content"], alone["stamp"])
            has_key = own["ways"] == 0
            own["spot"], own["out"] = alone["spot"], alone["out"]
            own["ways"] = alone["ways"] | FROM_OUTPUT | EMITTED * (ways == Way.UNIQUE)
            self._add_keys(by_key, own[has_key])
        return rows.compress(is_paired & is_ours)

    def _with_keys(self, chunk: Chunk, contents: Numbers, stamps: Numbers) -> Table:
        rows = np.zeros(len(contents), self._row)
        rows["content"], rows["high"], rows["stamp"] = contents, contents, stamps
        reading = read_records(self._settings, chunk.records, LATEST, chunk.unreadable_headers)
        fill(rows, reading)
        rows["ways"][list(reading.problems)] = NO_KEY
        return rows

    def _pair(self, inputs: Table, outputs: Table) -> Table:
        """Gives each input the ways of its topic, or else the dropped ones that it could have taken."""
        topics = self._topics
        if not (is_reached := self._scanner.are_below(inputs["spot"], topics.reached)).all():
            inputs = inputs.take((~is_reached).argsort(kind="stable"))  # the first to be paired
        could, outs, has_source = inputs["ways"], inputs["out"], outputs["spot"] != NOWHERE
        by_spot = inputs["content"] + inputs["spot"] * _ODD
        by_stamp = inputs["content"] + inputs["stamp"] * (_ODD * topics.keep_stamps)
        marks = np.where(has_source, outputs["spot"], outputs["stamp"] * topics.keep_stamps)
        labels = outputs["content"] + marks * _ODD
        # A row that the table refused is in the invalid topic as well as in the unique one.
        is_echo = (outputs["ways"] & Way.INVALID != 0) & topics.has_table
        is_recovered = (outputs["ways"] & RECOVERED != 0) & ~is_echo
        ways = could & topics.dropped | Way.INVALID * (could & _TOMBSTONE != 0)

        for are_echoes, (chosen, offered) in product(
            (False, True), [(has_source, by_spot), (~has_source, by_stamp)]
        ):
            if len(own := np.flatnonzero(chosen & (is_echo == are_echoes) & ~is_recovered)):
                free = np.flatnonzero((outs == NOWHERE) | are_echoes)
                found = np.r_[free, NOWHERE][pair(labels[own], offered[free])]
                extra, fits = own[found == NOWHERE], np.r_[outs, 0][found] == NOWHERE
                self._left_over(outputs[extra], labels[extra], offered, inputs["spot"])
                outs[found[fits]], ways[found[fits]] = outputs["out"][own[fits]], outputs["ways"][own[fits]]
        if is_recovered.any():
            late, own = outputs["ways"] & Way.LATE != 0, np.flatnonzero(is_recovered)
            extra = own[pair(labels[own], labels[late]) == NOWHERE]
            self._left_over(outputs[extra], labels[extra], labels[late], outputs["out"][late])
        is_misread = (could & NO_KEY != 0) & (outs != NOWHERE) & (ways & Way.INVALID == 0)
        is_misread &= self._in_period(inputs["stamp"])
        self._misreads |= bool(is_misread.any())
        why = "the job could read it, and the audit can't: give the job's --schema-registry or --parse"
        self.report.add(UNCERTAIN, why, inputs["spot"][is_misread])
        inputs["ways"] = ways | could & NO_KEY | EMITTED * ((ways == Way.UNIQUE) & (not self._is_whole))
        return inputs

    def _left_over(self, outputs: Table, labels: Numbers, offered: Numbers, spots: Numbers) -> None:
        counted = self._in_period(outputs["stamp"])
        outputs, labels = outputs[counted], labels[counted]
        if len(outputs):
            distinct, each = np.unique(labels, return_inverse=True)
            twins = np.r_[spots, NOWHERE][pair(distinct, offered)][each]
            has_twin, topics = twins != NOWHERE, self._topics
            self.report.add("doubled", "it is a second output for", outputs["out"][has_twin], twins[has_twin])
            cut = max(topics.cuts[name] for name in topics.inputs)
            foreign = outputs[~has_twin]
            self._blame("foreign", "no input record is like it", foreign["out"], foreign["stamp"], cut)

    def _check_keys(self, rows: Table) -> None:
        report, ways, earliest = self.report, rows["ways"], rows["stamp"].copy()
        could, originals = np.zeros(len(rows), np.int64), np.full(len(rows), NOWHERE)
        is_emitted, in_period = ways & EMITTED != 0, self._in_period(rows["stamp"])
        if len(near := np.flatnonzero(_are_on_time(rows) & have_company(rows["high"]))):
            found = find_originals(rows[near], is_emitted[near], self._settings)
            could[near], originals[near], earliest[near] = found
            self._blame_doubles(*find_doubles(rows[near[is_emitted[near]]], self._settings))

        is_input, is_missing = ways & FROM_OUTPUT == 0, rows["out"] == NOWHERE
        is_reached = ~is_input
        is_reached[is_input] = self._scanner.are_below(rows["spot"][is_input], self._topics.reached)
        # A repeat that is in a topic needs only some original. A dropped one needs one of its own kind.
        could = np.where(is_missing | (could == 0), could, Way.REPEATS)
        taken = ways & (could | Way.UNIQUE | Way.LATE | Way.INVALID)
        taken &= -taken  # the first of them
        self._note(rows, taken, originals, is_reached)
        counted = in_period & is_input
        report.records += int(counted.sum())
        report.counts["pending"] += int((counted & ~is_reached).sum())
        report.counts["recovered"] += int((in_period & is_emitted & (ways & RECOVERED != 0)).sum())
        for output in self._settings.verdicts:
            own = counted & is_reached & (taken == Way[output.name])
            report.counts[output.output] += int(own.sum())
            report.without_topic[output.output] += int((own & is_missing).sum())
        is_lost = in_period & is_reached & (taken == 0) & (not self._misreads)  # originals may be among them
        self._blame_losses(rows[is_lost], earliest[is_lost])

    def _blame_doubles(self, seconds: Table, firsts: Table) -> None:
        counted = self._in_period(seconds["stamp"]) | self._in_period(firsts["stamp"])
        is_latest = self._settings.keeps_latest
        is_exact = (seconds["time"] == firsts["time"]) | is_latest
        exact = ", in this version or a higher one," if is_latest else ","
        for chosen, how in ((counted & is_exact, exact), (counted & ~is_exact, ", with another time,")):
            why = f"its key came out before{how} at"
            self.report.add("doubled", why, seconds["out"][chosen], firsts["out"][chosen])

    def _blame_losses(self, rows: Table, earliest: Numbers) -> None:
        topics, is_missing = self._topics, rows["out"] == NOWHERE
        spots = np.where(rows["ways"] & FROM_OUTPUT, rows["out"], rows["spot"])
        is_early = is_missing & self._scanner.are_below(spots, topics.began)
        self.report.add(UNCERTAIN, "it is from before the place where the job began", spots[is_early])
        cut = max(topics.cuts[topics.unique], *map(topics.expired, topics.ways))
        earliest = np.where(rows["ways"] & NO_KEY, earliest, np.minimum(earliest, rows["time"])).clip(0)
        reasons = {"it is in no output": is_missing & ~is_early, "it has no original": ~is_missing}
        for why, chosen in reasons.items():
            self._blame("lost", why, spots[chosen], earliest[chosen] - self._margin, cut)

    def _blame(self, kind: str, why: str, spots: Numbers, stamps: Numbers, cut: int) -> None:
        """What would clear a record may have been deleted, if its timestamp is not after the cut."""
        is_sure = ((stamps > cut) | (cut == NEVER)) & (not self._topics.was_reset)
        self.report.add(kind, why, spots[is_sure])
        self.report.add(UNCERTAIN, f"{why}, but records have been deleted", spots[~is_sure])

    def _note(self, rows: Table, taken: Numbers, originals: Numbers, is_reached: Mask) -> None:
        """Told of each row's output, which is 0 if it has none."""


def _are_on_time(rows: Table) -> Mask:
    """Those that may have been. They have keys."""
    is_aside = (rows["out"] != NOWHERE) & (rows["ways"] & (Way.UNIQUE | Way.REPEATS) == 0)
    on_time: Mask = ~is_aside & (rows["ways"] & NO_KEY == 0)
    return on_time
