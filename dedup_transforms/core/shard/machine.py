"""A shard as a state machine: `step(state, event, now)` returns the effects that its runner must apply.

The machine follows the watermark (ladder.py), and tells its store (stores.py) when to judge and when to
forget. What it has stored says which state it is in:

                 Greeting, and any Seeds   End, or a Tick too far ahead
      OPENING ───────────────▶ RUNNING ───────────────────────────────────▶ STOPPED
     │  Records wait           ▲     │                                       ▲   │
     │                  enough │     │ a restore with                 End, or│   │ Records, a Hold
     │ any Seeds, on    Sweeps │     ▼ a lower resolution        such a Tick │   │ or a Greeting
     ▼ bounded input          CATCHING UP ───────────────────────────────────┘   │
    BOUNDED                        ▲─────────────────────────────────────────────┘

- OPENING. Greetings are sent once, when a job first starts, so a shard that never gets one was added at a
  restore. It lacks the keys that it should hold, so it judges nothing, and fails at its first tick. A seeded
  shard also waits until it has been told the total of its seeds, and has taken in that much.
- RUNNING. A tick raises the horizon, and the sweep that follows it forgets. The ladder's lowest rung holds
  back the watermark downstream.
- STOPPED. Time has ended, truly or not. What was learned is gone, and the floor stays.
- CATCHING UP. As RUNNING, but the watermark downstream may be far ahead of what was learned, until the ladder
  has had the rounds to find any jump. Only a store with keys downstream passes through this state.
- BOUNDED. There is no watermark, so records are judged at once and nothing is forgotten.

No runner announces a restore. Every event checks the stored settings, and notices a new resolution.

On Flink, `flink stop` can send the end of time just ahead of its savepoint. Once that has passed through a
step, Beam erases its state and fires the windows after it. So there a shard *lingers*: for a few seconds it
keeps a timer at 1970, which holds the watermark where it was, and another at the end, which asks whether time
has still ended. When that one stays silent, the job has been restored, and the shard runs again, from the
watermark that it had learned before the false end.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

import msgspec

from dedup_transforms.core.micros import NEVER, SECOND, show_time
from dedup_transforms.core.shard import bags, names
from dedup_transforms.core.shard.effects import Effect, Gauge, Resume, SaveHeader, SetTimers, Warn
from dedup_transforms.core.shard.ladder import END_OF_TIME, TIMER_STEP, Ladder
from dedup_transforms.core.shard.messages import Pack, decode_pack, encode
from dedup_transforms.core.shard.readings import as_stored
from dedup_transforms.core.shard.state import Opening, ShardState, StepContext, new_header, open_header
from dedup_transforms.core.shard.stores import KeyStore

_STALL: Final = 30 * SECOND


@dataclass(frozen=True)
class Greeting:
    pack: Pack


@dataclass(frozen=True)
class Records:
    pack: Pack


@dataclass(frozen=True)
class Seeds:
    """Records that were judged elsewhere. They must come before any that they could match."""

    floor: int
    pack: Pack


@dataclass(frozen=True)
class Tick:
    """The watermark has reached `time`."""

    tag: str
    time: int


@dataclass(frozen=True)
class Sweep:
    """A round of timers has passed since the tick at `time` set it."""

    time: int


@dataclass(frozen=True)
class End:
    """The watermark has reached the end of time, which may be a lie."""

    lingering_until: int | None = None
    """By the wall clock, if the shard has met this end before."""


@dataclass(frozen=True)
class Hold:
    """A lingering shard's hold on the watermark has fired. At `TIMER_STEP`, no End has set it back."""

    tag: str
    time: int


Event = Greeting | Records | Seeds | Tick | Sweep | End | Hold | Resume


def message_event(encoded: bytes) -> Event:
    pack = decode_pack(encoded)
    if pack.seed_floor is not None:
        return Seeds(pack.seed_floor, pack)
    return Records(pack) if pack.rows else Greeting(pack)


def timer_event(tag: str, time: int) -> Event:
    if tag.startswith(names.LINGER_UNTIL):
        return End(int(tag.removeprefix(names.LINGER_UNTIL)))
    if tag.startswith(names.HOLD_UNTIL):
        return Hold(tag, time)
    return End() if tag == names.END else Sweep(time) if tag == names.SWEEP else Tick(tag, time)


@dataclass(frozen=True)
class ShardMachine:
    store: KeyStore
    ladder: Ladder | None
    """None for bounded input."""
    shards: int
    settings: Mapping[str, str]
    """Those that the state must be restored with, besides `shards`."""
    linger: int = 0
    is_seeded: bool = False
    """Whether seeds and their total come at the first start. Otherwise seeds are taken in at any time."""

    def step(self, state: ShardState, event: Event, now: int) -> list[Effect]:
        """Raises ValueError for state that was restored with other settings, or that is missing."""
        if isinstance(event, Hold) and event.time != TIMER_STEP:
            return [SetTimers({event.tag: TIMER_STEP})] if event.time == 0 else []
        effects = self._linger(event, now) if isinstance(event, End) and self.linger else []
        settings = {**self.settings, "shards": str(self.shards)}
        header = open_header(state.header, settings) if state.header else new_header(settings)
        step = StepContext(state, header, self.store.rules, now, effects)
        self._refuse_if_stuck(step, event)
        if not state.header:
            if not isinstance(event, Greeting | Records | Seeds):
                return effects  # FnApiRunner can hand a step the timers of another use of its DoFn
            step.do(SetTimers({names.END: END_OF_TIME}))
            if self.ladder or self.is_seeded:
                header.opening = Opening(needs_greeting=bool(self.ladder), needs_total=self.is_seeded)
        if header.opening:
            self._open(step, event, header.opening)
        elif isinstance(event, Resume):
            self._judge_waiting(step)
        elif isinstance(event, Seeds) and self.is_seeded:
            message = (
                "The job was restored, so seen= is ignored: seeds apply only at a first start. If it was"
                " stopped before all of them were in, start it again without the saved state."
            )
            step.do(Warn("seeds", message))
        else:
            self._handle(step, event)
        if (saved := msgspec.json.encode(header)) != state.header:
            step.do(SaveHeader(saved))
        return effects

    def _linger(self, end: End, now: int) -> list[Effect]:
        # Where a false end has left them, these two would vouch for the next one.
        timers = {names.LOWEST_RUNG: 0, names.SWEEP: 0}
        if (until := end.lingering_until) is not None:
            timers[f"{names.HOLD_UNTIL}{until}"] = END_OF_TIME
        if until is None or now > until + self.linger:  # the second was left by an earlier stop
            until = now + self.linger + -now % SECOND  # rounded, so that the two share their timers
        if now < until:
            timers |= {f"{names.HOLD_UNTIL}{until}": 0, f"{names.LINGER_UNTIL}{until}": END_OF_TIME}
        message = "The watermark has reached the end of time: the job is being stopped or drained."
        return [Warn("end", message), SetTimers(timers)]

    def _refuse_if_stuck(self, step: StepContext, event: Event) -> None:
        opening = step.header.opening
        is_ungreeted = opening.needs_greeting if opening else not step.state.header
        if is_ungreeted and isinstance(event, Tick) and event.tag == names.UNGREETED:
            raise ValueError(
                f"shard {step.state.number} has no saved state. Either shards was lower than"
                f" {self.shards} when the state was written, or the job was drained, which erases it."
                " Put shards back, restore an earlier savepoint, or start without one"
            )
        if opening and opening.needs_seeds and (isinstance(event, End) or not self.is_seeded):
            raise ValueError(
                f"shard {step.state.number} was stopped before all of seen= was in, so it can't judge the"
                " records that wait. Start again with seen=, and without the saved state"
            )

    def _open(self, step: StepContext, event: Event, opening: Opening) -> None:
        if isinstance(event, Records):
            bags.add(step, names.WAITING_STATE, encode(event.pack))
        else:
            self._handle(step, event)
        match event:
            case Greeting():
                opening.needs_greeting = False
            case Seeds(_, pack) if self.is_seeded:
                opening.seed_bytes_due += (pack.seed_total or 0) - len(pack.rows)
                opening.needs_total &= pack.seed_total is None
        if opening.needs_greeting and isinstance(event, Records | Seeds):
            step.do(SetTimers({names.UNGREETED: 0}))
        if not opening.needs_greeting and not opening.needs_seeds:
            step.header.opening = None
            self._judge_waiting(step)

    def _judge_waiting(self, step: StepContext) -> None:
        """A bag to a step, so that the worker never holds them all."""
        for encoded in bags.take_some(step, names.WAITING_STATE):
            self._handle(step, message_event(encoded))
        if bags.is_listed(step, names.WAITING_STATE):
            step.do(Resume())

    def _handle(self, step: StepContext, event: Event) -> None:
        if self.ladder is None:
            self._bounded(step, event)
        else:
            self._streaming(step, event, self.ladder)

    def _bounded(self, step: StepContext, event: Event) -> None:
        match event:
            case Records(pack):
                self.store.judge(step, pack)
            case Seeds(floor, pack):
                self.store.seed(step, floor, pack)
            case End():
                step.state.cache.take(step.header.token)

    def _streaming(self, step: StepContext, event: Event, ladder: Ladder) -> None:
        progress = step.header.progress
        if progress.running and progress.resolution != ladder.resolution:
            self._change_resolution(step, ladder)
        match event:
            case Greeting() | Hold():
                self._keep_running(step, ladder)
            case Records(pack):
                self._judge(step, pack, ladder)
            case Seeds(floor, pack):
                self._keep_running(step, ladder)
                self.store.seed(step, floor, pack)
            case Tick(tag, time) if progress.running and ladder.is_too_far(time, step.now):
                self._stop(step, doubted=time)
            case Tick(tag, time) if progress.running:
                self._tick(step, tag, time, ladder)
            case Sweep(time) if progress.running:
                self._sweep(step, time)
            case End():
                self._stop(step, doubted=NEVER)
                progress.learned = step.header.proven
        self.store.cover(step, step.rules.horizon(progress.learned))

    def _judge(self, step: StepContext, pack: Pack, ladder: Ladder) -> None:
        self._keep_running(step, ladder)
        progress = step.header.progress
        # Such a source holds a verdict until its batch is whole, and only its own watermark waits with it. A
        # ladder that lagged could let a record through, catch up meanwhile, and close that record's window.
        if pack.watermark > (before := max(progress.learned, 0)):
            self._tick(step, "", pack.watermark, ladder)
            # The runner's watermark trails it, so steady traffic moves the sweep's timer on before it fires.
            if pack.watermark // ladder.resolution > before // ladder.resolution and _has_expired_keys(step):
                self.store.forget(step)
        if not progress.probed and pack.items:
            step.do(SetTimers(ladder.probe(progress, max(stamp for _, stamp, _ in pack.items))))
        _watch_for_stall(step, ladder)
        if readable := as_stored(step, pack):
            self.store.judge(step, readable)

    def _keep_running(self, step: StepContext, ladder: Ladder) -> None:
        if not step.header.progress.running:
            if step.header.progress.resolution:  # at a first start, the greeting holds the watermark itself
                self._fall_behind(step, ladder)
            step.do(SetTimers(ladder.start(step.header.progress, step.now)))

    def _change_resolution(self, step: StepContext, ladder: Ladder) -> None:
        progress = step.header.progress
        if ladder.resolution < progress.resolution:  # the old rungs let the watermark further ahead
            reached = max(progress.learned, 0) + progress.resolution - ladder.resolution
            self.store.cover(step, step.rules.horizon(reached))
            self._fall_behind(step, ladder)
        step.do(SetTimers(ladder.start(progress, step.now)))

    def _fall_behind(self, step: StepContext, ladder: Ladder) -> None:
        if self.store.has_keys_downstream:
            step.header.rounds_to_catch_up = ladder.most_rounds

    def _tick(self, step: StepContext, tag: str, time: int, ladder: Ladder) -> None:
        header, progress = step.header, step.header.progress
        has_risen = time > progress.learned
        if self.linger and tag == names.LOWEST_RUNG:  # set in an earlier round, which therefore had no end
            header.proven = max(header.proven, min(progress.learned, time - ladder.resolution))
        step.do(SetTimers(ladder.climb(progress, tag, time)))
        if has_risen:
            header.unticked_since = None
            step.do(Gauge("watermark_ms", time // 1000), Gauge("watermark_stalled_seconds", 0))
            if _has_expired_keys(step) or progress.doubted != NEVER or header.rounds_to_catch_up:
                step.do(SetTimers({names.SWEEP: time}))

    def _sweep(self, step: StepContext, time: int) -> None:
        header, step.trusted = step.header, time
        header.progress.doubted = NEVER
        if _has_expired_keys(step):
            self.store.forget(step)
        if header.rounds_to_catch_up and header.progress.learned != NEVER:
            header.rounds_to_catch_up -= 1
            step.do(SetTimers({names.SWEEP: header.progress.learned}))

    def _stop(self, step: StepContext, doubted: int) -> None:
        header, progress = step.header, step.header.progress
        progress.learned, progress.running, progress.doubted = NEVER, False, doubted
        header.unticked_since = None
        self.store.cover(step, END_OF_TIME)
        step.state.cache.take(header.token)


def _has_expired_keys(step: StepContext) -> bool:
    deadline = step.header.next_deadline
    return deadline is not None and deadline <= step.horizon


def _watch_for_stall(step: StepContext, ladder: Ladder) -> None:
    header = step.header
    if header.progress.doubted != NEVER:
        message = (
            f"The watermark has passed {show_time(header.progress.doubted)}, which is more than max_future"
            " ahead of the clock, and is not believed. The usual cause is a source record with a wrong"
            " timestamp."
        )
        step.do(Warn("doubted", message))
    header.unticked_since = header.unticked_since or step.now
    stalled = step.now - header.unticked_since
    if stalled >= _STALL + ladder.resolution:
        message = (
            f"Records have been arriving for {stalled // SECOND} s while the watermark stood still. They are"
            " still deduplicated, but no key is forgotten, so state grows. The usual cause is a Kafka"
            " partition, or another input, that is idle or has never had a record."
        )
        step.do(Gauge("watermark_stalled_seconds", stalled // SECOND), Warn("stalled", message))
