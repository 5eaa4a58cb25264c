"""A Flink session cluster of one JobManager and one or two TaskManagers, and Beam's job server."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import requests

from cluster.jars import flink_jars
from cluster.processes import HOST, PATIENCE, Process, free_port, is_listening, java, wait_for

ROOT = Path(__file__).parent.parent

_JOB_MANAGER = "org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint"
_TASK_MANAGER = "org.apache.flink.runtime.taskexecutor.TaskManagerRunner"
_FIRST, _SECOND = "taskmanager", "second taskmanager"


class Flink:
    """It has Flink's default memory limits. Without `quick_start`: a larger heap, and the full JIT."""

    def __init__(self, folder: Path, series: str, quick_start: bool = True, slots: int = 8) -> None:
        self.folder = folder
        self.jars = flink_jars(series)
        self._quick_start = quick_start
        self._rest_port, self._job_port, self._expansion_port = free_port(), free_port(), free_port()
        self.job_endpoint = f"{HOST}:{self._job_port}"
        self.expansion_service = f"{HOST}:{self._expansion_port}"
        self.address = f"{HOST}:{self._rest_port}"
        self._processes: dict[str, Process] = {}
        self._http = requests.Session()
        self._http.trust_env = False  # No proxy for loopback.
        settings = {
            "jobmanager.rpc.address": HOST,
            "jobmanager.rpc.port": free_port(),
            "jobmanager.bind-host": HOST,
            "rest.address": HOST,
            "rest.bind-address": HOST,
            "rest.port": self._rest_port,
            "taskmanager.host": HOST,
            "taskmanager.bind-host": HOST,
            # The slots share RocksDB's memory, and with an eighth of it a large state is slow.
            "taskmanager.numberOfTaskSlots": slots,
            "taskmanager.load-balance.mode": "SLOTS",  # A job spans the TaskManagers that there are.
            # What Flink's start script works out from its default of 1728m for the process.
            "taskmanager.cpu.cores": 2,
            "taskmanager.memory.task.heap.size": "384m",
            "taskmanager.memory.task.off-heap.size": "0m",
            "taskmanager.memory.framework.heap.size": "128m",
            "taskmanager.memory.framework.off-heap.size": "128m",
            "taskmanager.memory.network.min": "128m",
            "taskmanager.memory.network.max": "128m",
            "taskmanager.memory.managed.size": "512m",
            "taskmanager.memory.jvm-metaspace.size": "256m",
            "taskmanager.memory.jvm-overhead.min": "192m",
            "taskmanager.memory.jvm-overhead.max": "192m",
            "io.tmp.dirs": folder,
            "web.tmpdir": folder,
            "classloader.resolve-order": "parent-first",
            "execution.checkpointing.dir": (folder / "checkpoints").as_uri(),
            "execution.checkpointing.savepoint-dir": (folder / "savepoints").as_uri(),
            "execution.checkpointing.incremental": "true",
            "restart-strategy.type": "fixed-delay",
            "restart-strategy.fixed-delay.attempts": 1000,
            "restart-strategy.fixed-delay.delay": "1s",
            # A killed TaskManager is noticed at the next heartbeat, and the REST API is current.
            "heartbeat.interval": "1s",
            "metrics.fetcher.update-interval": "200ms",
            "web.refresh-interval": "200ms",
            "web.checkpoints.history": 1000,
            # One that is only slow is not given up.
            "heartbeat.timeout": f"{PATIENCE}s",
            "pekko.ask.timeout": f"{PATIENCE}s",
            "pekko.lookup.timeout": f"{PATIENCE}s",
            "pekko.tcp.timeout": f"{PATIENCE}s",
        }
        (folder / "config.yaml").write_text("".join(f"{name}: {value}\n" for name, value in settings.items()))
        self._worker = folder / "worker.sh"
        start = shlex.join([sys.executable, "-m", "cluster.worker"])
        self._worker.write_text(f'#!/bin/sh\ncd "$CODE" && exec {start} "$@"\n')
        self._worker.chmod(0o700)
        # Beam's LOOPBACK workers would listen on every interface. These are the TaskManager's children.
        self.worker_args = [
            "--environment_type=PROCESS",
            self.workers_from(ROOT),
            "--experiments=disable_logging_submission_environment",
        ]
        storage = (folder / "rocksdb").as_uri()
        self.rocksdb_args = ["--state_backend=rocksdb", f"--state_backend_storage_path={storage}"]
        self.beam_args = [f"--job_endpoint={self.job_endpoint}", *self.worker_args]

    def workers_from(self, code: Path) -> str:
        """The option that has a job's Python workers run this checkout."""
        variables = {"CODE": str(code), "MALLOC_ARENA_MAX": "1"}  # as docs/guides/scale.md advises
        return "--environment_config=" + json.dumps({"command": str(self._worker), "env": variables})

    def start(self) -> None:
        self._start("jobmanager", java(self.jars, "768m"), _JOB_MANAGER, "--configDir", self.folder)
        self.start_task_manager()
        self._start(
            "jobserver",
            java(self.jars, "768m"),
            "JobServer",
            self.address,
            str(self._job_port),
            str(self._expansion_port),
            self.folder / "artifacts",
            next(jar for jar in self.jars if jar.name.startswith("jamm")),
        )

    def start_task_manager(self, second: bool = False, direct_megabytes: int = 256) -> None:
        jvm = java(self.jars, "512m") if self._quick_start else java(self.jars, "2g", quick_start=False)
        limits = (f"-XX:MaxDirectMemorySize={direct_megabytes}m", "-XX:MaxMetaspaceSize=256m")
        command = [*jvm, *limits, _TASK_MANAGER, "--configDir", str(self.folder)]
        self._processes[_SECOND if second else _FIRST] = Process(command, self.folder / f"{_FIRST}.log")

    def kill_task_manager(self, second: bool = False) -> None:
        """Its Python workers die with it."""
        self._processes[_SECOND if second else _FIRST].stop()

    @contextlib.contextmanager
    def second_task_manager(self) -> Iterator[None]:
        """A job that starts meanwhile, at a parallelism of 2 or more, runs on both."""
        self.start_task_manager(second=True)
        try:
            self._wait_for_task_managers(2)
            yield
        finally:
            self.kill_task_manager(second=True)
        self._wait_for_task_managers(1)

    @contextlib.contextmanager
    def zombie_workers(self, second: bool = False) -> Iterator[None]:
        """Replaces a TaskManager. Its Python workers outlive it, frozen, and wake at the end."""
        lost = self._processes[f"lost {len(self._processes)}"] = self._processes[
            _SECOND if second else _FIRST
        ]
        with self.frozen_python_workers(lost.children()):
            lost.send_signal(signal.SIGKILL)
            self.start_task_manager(second)
            yield

    def servers(self) -> list[int]:
        """The process ids of the JobManager and the TaskManagers."""
        return [process.pid for process in self._running("jobmanager", _FIRST, _SECOND)]

    def python_workers(self) -> list[int]:
        return [pid for manager in self._running(_FIRST, _SECOND) for pid in manager.children()]

    def kill_python_workers(self, only: Sequence[int] | None = None) -> None:
        self._signal_python_workers(signal.SIGKILL, only)

    @contextlib.contextmanager
    def frozen_python_workers(self, only: Sequence[int] | None = None) -> Iterator[None]:
        """Stops them where they are, as a long pause would, and wakes those that are left at the end."""
        workers = self._signal_python_workers(signal.SIGSTOP, only)
        try:
            yield
        finally:
            self._signal_python_workers(signal.SIGCONT, workers)

    def worker_log(self) -> str:
        """The TaskManagers' log, which the Python workers write to as well."""
        return self._processes[_FIRST].output()

    def wait_until_ready(self) -> None:
        self._processes["jobmanager"].wait_for("it listened", lambda: is_listening(self._rest_port))
        self._processes["jobserver"].wait_for("it listened", lambda: is_listening(self._job_port))
        self._processes[_FIRST].wait_for("it registered", lambda: self.rest("overview")["taskmanagers"])

    def rest(self, path: str, method: str = "GET", **body: Any) -> Any:
        reply = self._http.request(
            method, f"http://{self.address}/{path}", json=body or None, timeout=PATIENCE
        )
        reply.raise_for_status()
        return reply.json()

    def stop(self) -> None:
        for process in self._processes.values():
            process.stop()

    def _wait_for_task_managers(self, count: int) -> None:
        wait_for(f"{count} TaskManagers", lambda: self.rest("overview")["taskmanagers"] == count)

    def _running(self, *names: str) -> list[Process]:
        return [each for name, each in self._processes.items() if name in names and each.exit_code is None]

    def _signal_python_workers(self, how: signal.Signals, only: Sequence[int] | None) -> Sequence[int]:
        workers = wait_for("a Python worker", self.python_workers) if only is None else only
        for worker in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, how)
        return workers

    def _start(self, name: str, command: list[str], *arguments: str | Path) -> None:
        self._processes[name] = Process([*command, *arguments], self.folder / f"{name}.log")
