import importlib
import pkgutil

import apache_beam as beam
import pytest
from apache_beam.runners import create_runner
from apache_beam.testing.test_stream import TestStream

import dedup_transforms
from dedup_transforms import DeduplicateEvents, KafkaJob, ReadKafka
from dedup_transforms.beam.runtime.releases import require_beam, runner_name


@pytest.mark.parametrize("version", ["2.77.0", "2.77.0rc1", "2.78.0.dev", "2.100.0", "3.0.0"])
def test_a_new_enough_beam_is_accepted(monkeypatch, version):
    monkeypatch.setattr(beam, "__version__", version)
    require_beam("2.77", "Flying", "walk")


@pytest.mark.parametrize("version", ["2.60.0", "2.76.1", "2.9.0"])
def test_an_older_beam_is_refused_by_name(monkeypatch, version):
    monkeypatch.setattr(beam, "__version__", version)
    with pytest.raises(ValueError, match=f"Flying needs Beam 2.77 or later, and this is {version}.*or walk"):
        require_beam("2.77", "Flying", "walk")


@pytest.mark.parametrize("name", ["FnApiRunner", "BundleBasedDirectRunner"])
def test_a_runner_is_found_by_its_name(name):
    assert type(create_runner(runner_name(name))).__name__ == name


def test_kafka_on_flink_needs_a_newer_beam(monkeypatch):
    monkeypatch.setattr(beam, "__version__", "2.76.0")
    with pytest.raises(ValueError, match=r"ReadKafka needs Beam 2\.77"):
        beam.Pipeline("FlinkRunner", argv=[]) | ReadKafka("127.0.0.1:1", "events")
    with pytest.raises(ValueError, match=r"Kafka job on Flink needs Beam 2\.77"):
        KafkaJob("127.0.0.1:1")


def test_prism_needs_a_newer_beam_only_for_a_stream(monkeypatch):
    monkeypatch.setattr(beam, "__version__", "2.76.0")
    pipeline = beam.Pipeline("PrismRunner", argv=[])
    assert pipeline | beam.Create([{"id": 1}]) | "Bounded" >> DeduplicateEvents("id")
    with pytest.raises(ValueError, match=r"unbounded input on PrismRunner needs Beam 2\.77"):
        pipeline | TestStream() | DeduplicateEvents("id", "t", 10)


def test_every_module_imports():
    """On the oldest Beam, this finds a name that it lacks."""
    names = {module.name for module in pkgutil.walk_packages(dedup_transforms.__path__, "dedup_transforms.")}
    for name in sorted(names - {"dedup_transforms.__main__"}):
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name not in ("httpx", "psycopg", "redis"):  # the extras
                raise
