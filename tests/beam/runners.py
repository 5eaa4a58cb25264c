"""Running a transform on each real local runner, and reading back its outputs and metrics."""

from collections import defaultdict
from dataclasses import dataclass
from uuid import uuid4

import apache_beam as beam
from apache_beam.metrics import MetricsFilter
from apache_beam.options.pipeline_options import PipelineOptions

from dedup_transforms.testing import _test_stream

_results = {}


class Result(defaultdict):
    """The elements of each output, and the `job` that made them."""

    def ids(self):
        """The sorted `n` of the records in each output that has any."""
        return {
            name: sorted((row.element if name == "invalid" else row)["n"] for row in rows)
            for name, rows in self.items()
            if rows
        }

    def counter(self, name):
        return sum(found.committed for found in self._metrics("counters", name))

    def distribution(self, name):
        return self._metrics("distributions", name)[0].committed

    def gauge(self, name):
        return self._metrics("gauges", name)[0].committed.value

    def state_names(self):
        """The cells that BundleBasedDirectRunner still holds for the stateful steps."""
        steps = self.job._evaluation_context._transform_keyed_states.items()
        keys = [key for step, keys in steps if "Judge" in step.full_label for key in keys.values()]
        return {name for key in keys for cells in key.state.values() for name, cell in cells.items() if cell}

    def _metrics(self, kind, name):
        found = self.job.metrics().query(MetricsFilter().with_namespace("dedup_transforms"))[kind]
        return [each for each in found if each.key.metric.name == name]


def _collect(element, run, name):
    _results[run][name].append(element)


@dataclass
class Runner:
    name: str
    flags: tuple = ()

    @property
    def counts(self):
        """BundleBasedDirectRunner reports the metrics of only the first bundle of each step."""
        return self.name != "BundleBasedDirectRunner"

    def stream(self, transform, steps):
        return self.run(lambda pipeline: pipeline | _test_stream(steps) | transform, "--streaming")

    def batch(self, transform, elements):
        return self.run(lambda pipeline: pipeline | beam.Create(elements) | transform)

    def run(self, build, *flags):
        run = uuid4().hex
        result = _results[run] = Result(list)
        with beam.Pipeline(self.name, PipelineOptions([*self.flags, *flags])) as pipeline:
            for name, output in build(pipeline).items():
                output | f"Collect {name}" >> beam.Map(_collect, run, name)
        result.job = pipeline.result
        return _results.pop(run)
