"""The stateful DoFn that every transform here builds on: a shell around `core.shard.machine`."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any, Final

import apache_beam as beam
from apache_beam.coders import BytesCoder
from apache_beam.options.pipeline_options import DebugOptions
from apache_beam.transforms import userstate

from dedup_transforms.beam.runtime.applying import apply
from dedup_transforms.beam.runtime.cache import worker_cache
from dedup_transforms.beam.runtime.inputs import runs_on_flink
from dedup_transforms.beam.runtime.internals import QuickDoFn, pin_transform_id
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.effects import Resume
from dedup_transforms.core.shard.machine import Event, ShardMachine, message_event, timer_event
from dedup_transforms.core.shard.messages import Pack, encode
from dedup_transforms.core.shard.state import ShardState

_LINGER_ON_FLINK: Final = 10 * SECOND
_STATES: Final = (names.HEADER_STATE, names.LOG_STATE, names.WAITING_STATE, *names.SPARE_BAGS)
_SPARES: Final = [
    inspect.Parameter(
        name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=beam.DoFn.StateParam(userstate.BagStateSpec(name, BytesCoder())),
    )
    for name in names.SPARE_BAGS
]


def with_spare_bags(method: Any) -> Any:
    """Beam finds state in a method's signature. This puts the spare bags in place of its last parameter."""
    signature = inspect.signature(method)
    method.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *_SPARES])
    return method


class ShardFn(QuickDoFn):
    """Takes `(shard, encoded pack)` pairs."""

    HEADER = userstate.ReadModifyWriteStateSpec(names.HEADER_STATE, BytesCoder())
    LOG = userstate.BagStateSpec(names.LOG_STATE, BytesCoder())
    WAITING = userstate.BagStateSpec(names.WAITING_STATE, BytesCoder())
    TIMERS = userstate.TimerSpec(names.LADDER_TIMERS, beam.TimeDomain.WATERMARK)

    def __init__(self, machine: ShardMachine) -> None:
        self.machine = machine

    @with_spare_bags
    def process(
        self,
        message: tuple[int, bytes],
        header: Any = beam.DoFn.StateParam(HEADER),
        log: Any = beam.DoFn.StateParam(LOG),
        waiting: Any = beam.DoFn.StateParam(WAITING),
        timers: Any = beam.DoFn.TimerParam(TIMERS),
        *spares: Any,
    ) -> Iterator[Any]:
        states = dict(zip(_STATES, (header, log, waiting, *spares), strict=True))
        return self._step(message[0], message_event(message[1]), states, timers)

    @userstate.on_timer(TIMERS)
    @with_spare_bags
    def on_timer(
        self,
        number: Any = beam.DoFn.KeyParam,
        tag: Any = beam.DoFn.DynamicTimerTagParam,
        timestamp: Any = beam.DoFn.TimestampParam,
        header: Any = beam.DoFn.StateParam(HEADER),
        log: Any = beam.DoFn.StateParam(LOG),
        waiting: Any = beam.DoFn.StateParam(WAITING),
        timers: Any = beam.DoFn.TimerParam(TIMERS),
        **spares: Any,
    ) -> Iterator[Any]:
        states = dict(zip(_STATES, (header, log, waiting), strict=False)) | spares
        return self._step(number, timer_event(tag, timestamp.micros), states, timers)

    def _step(self, number: int, event: Event, states: dict[str, Any], timers: Any) -> Iterator[Any]:
        header = states[names.HEADER_STATE]
        while True:
            state = ShardState(number, header.read() or None, lambda bag: states[bag].read(), worker_cache())
            effects = self.machine.step(state, event, wall_clock())
            yield from apply(effects, states, timers)
            if Resume not in map(type, effects):
                return
            event = Resume()


def run_shards(
    packs: beam.PCollection,
    machine: ShardMachine,
    seeds: beam.PCollection | None = None,
    is_fed: bool = False,
) -> tuple[beam.PCollection, beam.PCollection]:
    """Returns the judged packs and the second output. A feed's packs include the greetings."""
    # Prism splits a slow bundle even of a stateful step, and both halves then read the same state.
    packs.pipeline.options.view_as(DebugOptions).add_experiment("prism_disable_sdf_split")
    if machine.ladder and runs_on_flink(packs):
        machine = dataclasses.replace(machine, linger=_LINGER_ON_FLINK)
    others = []
    if seeds is not None:
        machine = dataclasses.replace(machine, is_seeded=True)
        others.append(seeds)
    if machine.ladder and not is_fed:
        # So that a shard knows the watermark before its first record: a key never seen can be late too.
        others.append(
            packs.pipeline
            | names.START >> beam.Impulse()
            | names.GREET >> beam.FlatMap(_greet, machine.shards).with_output_types(tuple[int, bytes])
        )
    if others:
        packs = (packs, *others) | names.GATHER >> beam.Flatten()
    step = beam.ParDo(ShardFn(machine)).with_input_types(tuple[int, bytes]).with_output_types(Any)
    step.label = machine.store.label
    outputs = packs | names.JUDGE >> step.with_outputs(names.SIDE_TAG, main="judged")
    pin_transform_id(outputs.judged)
    return outputs.judged, outputs[names.SIDE_TAG]


def _greet(_: bytes, shards: int) -> list[tuple[int, bytes]]:
    return [(shard, encode(Pack())) for shard in range(shards)]
