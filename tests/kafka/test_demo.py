import subprocess
import sys

import pytest

from cluster.flink import ROOT


@pytest.mark.long
def test_the_demo_ends_with_a_clean_audit():
    done = subprocess.run(
        [sys.executable, "-m", "cluster.kafka_demo"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "30 late records: 10 recovered, 20 duplicates, 0 left" in done.stdout
    assert done.stdout.endswith("Clean: every record is in exactly one output, and no key came out twice.\n")
