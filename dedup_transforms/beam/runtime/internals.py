"""What Beam offers no public way to do. Tests fail if a new Beam changes any of it."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from types import MethodType, SimpleNamespace
from typing import Any, Final

import apache_beam as beam
from apache_beam.transforms.core import get_function_args_defaults
from apache_beam.transforms.trigger import _Never
from apache_beam.transforms.window import GlobalWindow
from xxhash import xxh3_64_hexdigest

from dedup_transforms.core.shard import names

GLOBAL: Final = (GlobalWindow(),)

_Test = Callable[[Any], bool]


class NeverTrigger(_Never):
    """The trigger of the Beam model that fires only when a window closes."""


class QuickDoFn(beam.DoFn):
    """Tells Beam its methods' arguments, by the hook that Beam's own wrappers use.

    The direct runner otherwise reads the signature of every method, inherited ones too, several times for
    each bundle, which is much of the time of a test with `run_stream`.
    """

    def __init_subclass__(cls) -> None:
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if inspect.isfunction(inspect.getattr_static(cls, name)):
                setattr(cls, f"_inspect_{name}", staticmethod(partial(_arguments, method)))


def _arguments(method: Callable[..., Any]) -> tuple[list[Any], ...]:
    return tuple(map(list, _read_arguments(method)))


@cache
def _read_arguments(method: Callable[..., Any]) -> Any:
    return get_function_args_defaults(MethodType(method, QuickDoFn))


class _Unrepeatable(tuple[Any, ...]):
    def __mul__(self, _: Any) -> tuple[Any, ...]:
        return GLOBAL


GLOBAL_ONCE: Final = _Unrepeatable(GLOBAL)
"""Beam repeats the windows of what `process` gives, once for each window of its input. These it can't."""


def with_windowing(pcoll: beam.PCollection, windowing: beam.Windowing) -> beam.PCollection:
    """Declares the windowing of elements whose windows a DoFn has set, as Beam's own Reshuffle does."""
    pcoll._windowing = windowing
    return pcoll


def is_read(output: beam.PCollection) -> bool:
    """Whether any step takes it. Ask once the pipeline is whole."""
    return any(
        each is output
        for step in _steps(output.pipeline)
        for each in (*step.inputs, *(side.pvalue for side in step.side_inputs))
    )


def steps_after(outputs: Iterable[beam.PCollection], until: _Test = lambda _: False) -> Iterator[Any]:
    """The steps that the elements of these can reach, other than as side inputs, or through `until`."""
    reached = set(outputs)
    for step in _steps(next(iter(reached)).pipeline) if reached else ():
        if not reached.isdisjoint(step.inputs):
            reached.update(() if until(step) else step.outputs.values())
            yield step


def steps_before(output: beam.PCollection, until: _Test = lambda _: False) -> Iterator[Any]:
    """The steps that its elements can have come through, the nearest first, and none before `until`."""
    steps = [output.producer]
    for step in steps:
        step = step.parts[0] if step.parts else step  # with_outputs wraps the ParDo
        if not until(step):
            steps += [each.producer for each in step.inputs if each.producer and each.producer not in steps]
        yield step


def transform_that_made(output: beam.PCollection) -> Any:
    step = output.producer
    return step and (step.parts[0] if step.parts else step).transform  # with_outputs wraps the ParDo


def application_that_made(output: beam.PCollection, kind: type) -> Any:
    """That of the nearest transform of this kind around its step, with `inputs` and a `full_label`."""
    step = output.producer
    while step and not isinstance(step.transform, kind):
        step = step.parent
    return step


def current_label(pcoll: beam.PCollection) -> str:
    """The full label of the transform that is being expanded."""
    return str(pcoll.pipeline.transforms_stack[-1].full_label)


def before_run(pipeline: beam.Pipeline, check: Callable[..., None], *arguments: object) -> None:
    """Calls `check(*arguments)` once the pipeline is whole, when Beam checks its error handlers."""
    pipeline._register_error_handler(SimpleNamespace(verify_closed=partial(check, *arguments)))


def pin_transform_id(output: beam.PCollection) -> None:
    """Gives the step that made `output` an id that depends on its label alone.

    Saved timers hold that id. Beam's own ends in a pipeline-wide counter, so one more step upstream would
    keep a savepoint from restoring.
    """
    step = output.producer
    step = step.parts[0] if step.parts else step  # with_outputs wraps the ParDo
    label_digest = xxh3_64_hexdigest(step.full_label.encode())
    output.pipeline.component_id_map._obj_to_id[step] = names.PINNED_ID.format(label_digest=label_digest)


def name_as_output_of(output: beam.PCollection, sibling: beam.PCollection) -> None:
    """Gives `output` the name that it would have if the step that made `sibling` had made it.

    Flink finds a stage's saved state by the name of the stage's input.
    """
    name = sibling._unique_name().removesuffix(str(sibling.tag)) + output.tag
    output._unique_name = lambda: name


class LateParDo(beam.ParDo):
    """`complete` is given the DoFn as the pipeline is serialised, to add what only the whole graph shows.

    Beam copies a DoFn when it is applied, so nothing that it refers to could be filled in later.
    """

    def __init__(self, fn: beam.DoFn, complete: Callable[[Any], None]) -> None:
        super().__init__(fn)
        self._complete = complete

    def to_runner_api_parameter(self, context: Any, **options: Any) -> Any:
        self._complete(self.fn)
        return super().to_runner_api_parameter(context, **options)


def _steps(pipeline: beam.Pipeline) -> Iterator[Any]:
    """Those that are not composites, in the order in which they were applied."""
    steps = list(pipeline.transforms_stack[:1])
    while steps:
        step = steps.pop()
        steps += reversed(step.parts)
        # A composite that only picks one of its inputs has no parts either.
        is_picker = step.outputs and all(each in step.inputs for each in step.outputs.values())
        if not step.parts and not is_picker:
            yield step
