"""Public event files, against counts that a separate, naive implementation gave."""

import pytest

from tests.files.conftest import RUNNERS, contents

PHONES = "iot-out-of-order.csv --key S.Device.ID --key S.Message.ID --time S.Client.Detection.Time"
QUAKES = "earthquake-polls.csv --key id"
FRAMES = "adsb-frames.jsonl --key frame --time timestamp"


@pytest.mark.parametrize(
    ("words", "counts"),
    [
        (f"{PHONES} --allowed-lateness 0s", (8056, 0, 1544, 0)),
        (f"{PHONES} --allowed-lateness 1s", (9589, 0, 11, 0)),
        (f"{PHONES} --allowed-lateness 5s", (9600, 0, 0, 0)),
        (QUAKES, (2895, 2189, 0, 0)),
        (f"{QUAKES} --time time --allowed-lateness 86400s", (2895, 2189, 0, 0)),
        (f"{QUAKES} --time time --allowed-lateness 64800s", (2652, 1080, 1352, 0)),
        (
            "machine-temperature.csv --key timestamp --time timestamp --allowed-lateness 1800s",
            (22683, 7, 5, 0),
        ),
        (
            "exchange-feed.jsonl --key symbol --key sequence --time timestamp --allowed-lateness 1s",
            (1332, 2, 3, 55),
        ),
        (f"{FRAMES} --allowed-lateness 10s", (4119, 2452, 0, 0)),
        (f"{FRAMES} --allowed-lateness 1s --lifetime 60s --expiry fixed", (4095, 2476, 0, 0)),
        (f"{FRAMES} --allowed-lateness 1s --lifetime 60s --expiry sliding", (4034, 2537, 0, 0)),
        (f"{QUAKES} --compare-content", (2895, 2189 - 367, 0, 0)),
    ],
)
def test_both_runners_give_the_known_counts_and_the_same_bytes(dedup, real_data, words, counts):
    inline, on_beam = (dedup(f"{real_data}/{words}", runner) for runner in RUNNERS)
    assert inline.counts == counts
    assert inline.summary["conflicts"] == (367 if "--compare" in words else 0)
    assert contents(inline.folder) == contents(on_beam.folder)
    assert inline.said == on_beam.said


def test_the_suggested_lateness_keeps_what_it_promises(dedup, real_data):
    phones = f"{real_data}/{PHONES} --allowed-lateness"
    suggested = dedup(f"{phones} 0s").summary["suggested_lateness"]
    assert 0 < dedup(f"{phones} {suggested['99.9%']}").summary["late"] <= 9
    assert dedup(f"{phones} {suggested['100%']}").summary["late"] == 0
