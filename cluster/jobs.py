"""A job on the cluster: submitted by a real command, then watched and steered through Flink's REST API."""

from __future__ import annotations

import re
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from cluster.flink import ROOT, Flink
from cluster.processes import PATIENCE, ClusterError, Process, wait_for

KAFKA_COMMAND = ("-m", "dedup_transforms", "kafka")
_CAUSE = re.compile(r"(Caused by|[\w.]*Error|dedup_transforms[\w.]+): ")
_ENDED = ("FINISHED", "CANCELED", "FAILED")

T = TypeVar("T")


class Job:
    """Runs Python with `arguments` and the cluster's own options. Leaving the `with` cancels the job.

    `code` is the checkout that both the command and the Python workers run. Of two `--name=value`
    with one name, it gets only the last.
    """

    def __init__(
        self, flink: Flink, arguments: Sequence[str], own_job_server: bool = False, code: Path = ROOT
    ) -> None:
        self._flink = flink
        self._name = f"job-{uuid.uuid4().hex[:8]}"
        self._id: str | None = None
        self.may_fail = False
        own = [f"--job_name={self._name}", *(flink.worker_args if own_job_server else flink.beam_args)]
        words = [sys.executable, *arguments, *own, flink.workers_from(code)]
        by_name = {word.partition("=")[0] if word[:2] == "--" else at: word for at, word in enumerate(words)}
        self.client = Process(list(by_name.values()), flink.folder / f"{self._name}.log", cwd=code)

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is not KeyboardInterrupt and self._find() and self.state() not in _ENDED:
                self.rest("?mode=cancel", "PATCH")
                self.wait_until_ended()
        finally:
            self.client.stop()

    def rest(self, path: str = "", method: str = "GET", **body: object) -> Any:
        job_id = self._id or self.client.wait_for("Flink had the job", self._find)
        return self._flink.rest(f"jobs/{job_id}{path}", method, **body)

    def state(self) -> str:
        return str(self.rest("/status")["status"])

    def failures(self) -> list[str]:
        return [entry["stacktrace"] for entry in self.rest("/exceptions")["exceptionHistory"]["entries"]]

    def wait_for_exit(self) -> int | None:
        wait_for("the command to end", lambda: self.client.exit_code is not None)
        return self.client.exit_code

    def refusal(self, status: int = 2) -> str:
        """The one line with which the command gave up."""
        self.wait_for_exit()
        lines = self.client.output().splitlines()
        if self.client.exit_code != status or len(lines) != 1:
            raise ClusterError(f"the command exited with {self.client.exit_code}, and said {lines}")
        return lines[0]

    def first_failure(self) -> str:
        """The line that names the cause of the job's first failure."""
        stack = self.client.wait_for("it failed", self.failures)[-1]
        return [line for line in stack.splitlines() if _CAUSE.match(line)][-1]

    def why_refused(self) -> str:
        """For what either the command or the job may be the first to notice."""
        wait_for("a refusal", lambda: self.client.exit_code is not None or (self._find() and self.failures()))
        return self.first_failure() if self._id else self.refusal()

    def wait_for(self, what: str, condition: Callable[[], T | None], timeout: float = PATIENCE) -> T:
        """Like `processes.wait_for`, but gives up at a failure of the job, unless it `may_fail`."""

        def unless_failed() -> T | None:
            result = condition()
            if not (result or self.may_fail) and self.failures():
                raise ClusterError(f"the job failed before {what}: {self.first_failure()}")
            return result

        return self.client.wait_for(what, unless_failed, timeout)

    def wait_until_ended(self) -> str:
        wait_for("the job to end", lambda: self.state() in _ENDED)
        return self.state()

    def checkpoints(self) -> list[dict[str, Any]]:
        """The completed ones, oldest first."""
        history = self.rest("/checkpoints")["history"]
        return [entry for entry in reversed(history) if entry["status"] == "COMPLETED"]

    def wait_for_checkpoint(self) -> None:
        """Until one that began after this call is complete."""
        self.wait_for("it ran", lambda: self.state() == "RUNNING")
        begun = max((entry["id"] for entry in self.rest("/checkpoints")["history"]), default=0)
        self.wait_for("a checkpoint", lambda: any(entry["id"] > begun for entry in self.checkpoints()))

    def take_checkpoint(self) -> None:
        """For a job whose checkpoint interval is too long to wait for."""
        path = f"/checkpoints/{self.rest('/checkpoints', 'POST')['request-id']}"
        outcome = self.wait_for("a checkpoint", lambda: self.rest(path).get("operation"))
        if not outcome.get("checkpointId"):
            raise ClusterError(f"the checkpoint failed: {outcome}")

    def savepoint(self) -> str:
        return self._await_savepoint(self.rest("/savepoints", "POST", **{"cancel-job": False}))

    def stop(self, drain: bool = False) -> str:
        """What `flink stop` does. Returns the savepoint."""
        path = self._await_savepoint(self.rest("/stop", "POST", drain=drain))
        self.wait_until_ended()
        return path

    def metrics(self, name: str) -> list[float]:
        """The values, in every subtask, of the metrics whose names end so."""
        values = []
        for vertex in self.rest()["vertices"]:
            path = f"/vertices/{vertex['id']}/metrics"
            for metric in self.rest(path):
                if metric["id"].endswith(name):
                    values += [
                        float(found["value"]) for found in self.rest(f"{path}?get={quote(metric['id'])}")
                    ]
        return values

    def watermark_lag(self) -> float | None:
        """How many seconds the slowest subtask's learned watermark is behind the clock."""
        learned = self.metrics("watermark_ms")
        return time.time() - min(learned) / 1000 if learned else None

    def knows_watermark(self, within: float = 5) -> bool:
        lag = self.watermark_lag()
        return lag is not None and lag < within

    def _await_savepoint(self, trigger: dict[str, str]) -> str:
        path = f"/savepoints/{trigger['request-id']}"
        outcome = wait_for("the savepoint", lambda: self.rest(path).get("operation"))
        if "location" not in outcome:
            raise ClusterError(f"the savepoint failed: {outcome['failure-cause']['stack-trace'][:3000]}")
        return str(outcome["location"])

    def _find(self) -> str | None:
        jobs = self._flink.rest("jobs/overview")["jobs"]
        self._id = next((job["jid"] for job in jobs if job["name"] == self._name), None)
        return self._id
