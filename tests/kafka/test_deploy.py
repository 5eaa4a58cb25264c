"""The files in deploy/, as far as they run with no Docker or Kubernetes. See .ci/check-packages too."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import msgspec
import pytest
import yaml

from cluster.flink import ROOT
from cluster.processes import HOST, Process, free_port
from cluster.traffic import open_consumer
from tests.conftest import missing
from tests.flink.steps import events
from tests.kafka.inline import get, metrics

ALERTS = ROOT / "deploy" / "alerts.yaml"


def promtool(*arguments, **more):
    if not shutil.which("promtool"):
        missing("promtool comes with Debian's prometheus")
    return subprocess.run(["promtool", *arguments], capture_output=True, text=True, **more)


def test_the_manifests_two_replicas_pass_its_probes(kafka, traffic, tmp_path):
    """Only addresses and the config's folder are changed. $IMAGE_PATH holds the image's program."""
    config, deployment, _ = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    (mount,), (port,) = container["volumeMounts"], container["ports"]
    ((name, text),) = config["data"].items()
    (tmp_path / name).write_text(text.replace('"events', f'"{traffic.topic}.').replace('."', '"'))
    entry = json.loads(re.search(r"ENTRYPOINT (.*)", (ROOT / "deploy" / "Dockerfile").read_text())[1])
    if folder := os.environ.get("IMAGE_PATH"):
        program, where = [f"{folder}/{entry[0]}", *entry[1:]], tmp_path
    else:
        program, where = [sys.executable, "-m", "dedup_transforms"], ROOT

    with contextlib.ExitStack() as stack:
        pods = {}
        for own in (free_port() for _ in range(deployment["spec"]["replicas"])):
            changes = {mount["mountPath"]: str(tmp_path), f"0.0.0.0:{port['containerPort']}": f"{HOST}:{own}"}
            args = json.dumps(container["args"])
            for old, new in changes.items():
                assert old in args
                args = args.replace(old, new)
            variables = {**os.environ, "DEDUP_BOOTSTRAP_SERVERS": kafka.address}
            pods[own] = Process(
                [*program, *json.loads(args)], tmp_path / f"{own}.log", cwd=where, env=variables
            )
            stack.callback(pods[own].stop)
        for own, pod in pods.items():
            for probe in (
                container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")
            ):
                assert probe["port"] == port["name"]
                pod.wait_for("it passed", lambda own=own, path=probe["path"]: get(own, path)[0] == 200)

        traffic.send(events() * 2)
        active = pod.wait_for(
            "output", lambda: [own for own in pods if metrics(own)["duplicates_total"] == 100]
        )
        used = set(re.findall(r"dedup_transforms_\w+", ALERTS.read_text()))
        page = lambda: get(active[0], "/metrics")[1]  # noqa: E731
        pod.wait_for("the alerts' metrics", lambda: used <= set(re.findall(r"(?m)^\w+", page())))
        assert sorted(metrics(own)["standby"] for own in pods) == [0, 1]
        with contextlib.closing(
            open_consumer(kafka, [msgspec.toml.decode((tmp_path / name).read_text())["output-topic"]])
        ) as out:
            assert out.consume(1, 60)
        for pod in pods.values():
            pod.stop(signal.SIGTERM)
            lines = [json.loads(line) for line in pod.output().splitlines()]
            assert (pod.exit_code, lines[-1]["message"]) == (0, "The job has ended.")
        assert json.loads(pods[active[0]].output().splitlines()[-2])["unique"] == 100


WELL = {
    'role{role="active",instance="a"}': "1x30",
    'role{role="standby",instance="b"}': "1x30",
    "kafka_reachable": "1x30",
    "last_commit_age_seconds": "59x30",
    "kafka_lag_seconds": "2x30",
    "watermark_stalled_seconds": "0x30",
    "unique_total": "0+600x30",
    "late_total": "5x30",
    "invalid_total": "5x30",
}
ACTIVE, STANDBY, *_ = WELL


@pytest.mark.parametrize(
    ("changes", "alert"),
    [
        ({}, None),
        ({ACTIVE: "0x30"}, "DedupHasNoActiveReplica"),
        (dict.fromkeys(WELL, "1x3 stale"), "DedupHasNoActiveReplica"),
        ({STANDBY: "0x30"}, "DedupHasNoStandby"),
        ({"kafka_reachable": "0x30"}, "DedupCannotReachKafka"),
        ({"last_commit_age_seconds": "0+60x30"}, "DedupDoesNotCommit"),
        ({"kafka_lag_seconds": "0+30x30"}, "DedupIsBehind"),
        ({"watermark_stalled_seconds": "0+60x30"}, "DedupWatermarkIsStalled"),
        ({"watermark_stalled_seconds": "0+60x30", "unique_total": "9x30"}, None),
        ({"late_total": "0+1x30"}, "DedupHasLateRecords"),
        ({"invalid_total": "0+1x30"}, "DedupHasInvalidRecords"),
    ],
)
def test_each_fault_raises_its_alert_and_no_other(tmp_path, changes, alert):
    series = [{"series": f"dedup_transforms_{name}", "values": own} for name, own in (WELL | changes).items()]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "25m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (path := tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    done = promtool("test", "rules", path)
    assert done.returncode == 0, done.stdout + done.stderr
