"""A savepoint finds its state by these names. If one changes, users' savepoints no longer restore."""

import json
from pathlib import Path

import pytest

from dedup_transforms.core.shard import names
from tests.beam.graph import TRANSFORMS, describe

SAMPLES = Path(__file__).parents[2] / "samples"
RELEASED = {
    name: graph
    for path in SAMPLES.glob("graphs-*.json")
    for name, graph in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("steps_upstream", [0, 2])
def test_the_graph_is_the_released_one(name, steps_upstream):
    steps = describe(TRANSFORMS[name](), steps_upstream)
    for state in (step.get("state", {}) for step in steps.values()):
        if "header" in state or "directory" in state:  # the samples leave out the spare bags
            assert [state.pop(f"spare_{number}") for number in range(64)] == ["bag_spec"] * 64
    assert steps == RELEASED[name]


def test_timers_keep_their_tags():
    tags = [names.END, names.SWEEP, names.DOUBTED, names.UNGREETED, names.CLOCK_PROBE, names.STAMP_PROBE]
    assert tags == ["end", "sweep", "doubted", "ungreeted", "clock", "stamp"]
    assert (names.LINGER_UNTIL, names.HOLD_UNTIL, names.RELEASE_TAG) == ("linger until ", "hold until ", "")


def test_the_steps_around_a_transform_keep_their_labels():
    assert [names.WINDOWED, names.STAMP, names.WINDOW] == ["{label} windowed", "Stamp", "Window"]
    assert [names.LEAVE_WINDOWS, names.INSERT, names.IN_YAML] == ["Leave windows", "Insert", "Deduplicate"]
