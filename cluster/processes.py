"""Child processes that are waited for by condition, and always stopped."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

HOST = "127.0.0.1"
PATIENCE = 300
"""Seconds. Only a failure waits this long, so it is enough for a machine that is busy with other work."""

T = TypeVar("T")


class ClusterError(Exception):
    """A program is missing, or didn't do in time what was expected of it."""


def program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise ClusterError(f"{name} is not on the PATH")
    return path


_ports_given: set[int] = set()


def free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port: int = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def wait_for(what: str, condition: Callable[[], T | None], timeout: float = PATIENCE) -> T:
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise ClusterError(f"waited {timeout:g} s for {what}")
        time.sleep(0.2)
    return result


class Process:
    """A child in a process group of its own, which logs to a file."""

    def __init__(self, command: Sequence[str | Path], log: Path, **popen: Any) -> None:
        self.log = log
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **popen,
            )

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def children(self) -> list[int]:
        listed = subprocess.run(["pgrep", "-P", str(self._child.pid)], capture_output=True, text=True)
        return [int(pid) for pid in listed.stdout.split()]

    def wait_for(self, what: str, condition: Callable[[], T | None], timeout: float = PATIENCE) -> T:
        """Like `wait_for`, but give up as soon as the process ends."""

        def while_alive() -> T | None:
            ended = self.exit_code is not None
            result = condition()
            if ended and not result:
                raise ClusterError(f"{self.log.stem} ended before {what}:\n{self.output()[-3000:]}")
            return result

        return wait_for(f"{what} (see {self.log})", while_alive, timeout)

    def send_signal(self, how: signal.Signals) -> None:
        self._child.send_signal(how)

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        # Once the child has been reaped, its id may be someone else's.
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, how)
            self._child.wait()


def java(jars: Iterable[Path], heap: str, quick_start: bool = True) -> list[str]:
    """The start of a Java command. `quick_start` trades peak speed for less time spent compiling."""
    opened = ("java.lang", "java.util", "java.nio", "java.util.concurrent.atomic")
    return [
        program("java"),
        f"-Xmx{heap}",
        f"-Xms{heap}",
        "-XX:+UseSerialGC",
        "-XX:-UsePerfData",
        *(["-XX:TieredStopAtLevel=1"] if quick_start else []),
        *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in opened),
        "-Djava.net.preferIPv4Stack=true",
        "-Dorg.slf4j.simpleLogger.showDateTime=true",
        "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
        "-cp",
        os.pathsep.join(map(str, jars)),
    ]
