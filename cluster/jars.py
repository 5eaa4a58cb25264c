"""Fetch the cluster's jars with Maven, once, into the user's cache."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from cluster.processes import ClusterError, program

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "dedup-transforms"
FLINK_VERSIONS = {"1.20": "1.20.3", "2.0": "2.0.1"}

_HERE = Path(__file__).parent


def flink_jars(series: str) -> list[Path]:
    if series not in FLINK_VERSIONS:
        raise ClusterError(f"FLINK must be one of {', '.join(FLINK_VERSIONS)}, not {series!r}")
    jars = _fetch(
        _HERE / "flink-pom.xml",
        f"-Dflink.series={series}",
        f"-Dflink.version={FLINK_VERSIONS[series]}",
        # Beam's Python and Java sides must be the same version.
        f"-Dbeam.version={version('apache-beam')}",
    )
    return [_compile(sorted(_HERE.glob("java/*.java")), jars), *jars]


def kafka_jars() -> list[Path]:
    jars = _fetch(_HERE / "kafka-pom.xml")
    return [_compile([_HERE / "ManagedPolicy.java"], jars), *jars]


def program_jars(pom: Path, source: Path) -> list[Path]:
    """The class path of a Java program of one file. The pom is given Flink's default version."""
    jars = _fetch(pom, f"-Dflink.version={FLINK_VERSIONS['1.20']}")
    return [_compile([source], jars), *jars]


def _fetch(pom: Path, *properties: str) -> list[Path]:
    name = pom.name.removesuffix("-pom.xml")
    digest = hashlib.sha256(pom.read_bytes() + " ".join(properties).encode()).hexdigest()[:12]
    folder = CACHE / f"{name}-{digest}"
    if not folder.exists():
        print(f"Fetching {name}'s jars into {folder}", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            # Maven writes beside the pom, and a fetch that was cut short must not look finished.
            shutil.copy(pom, Path(scratch, "pom.xml"))
            command = [program("mvn"), "-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
            done = subprocess.run([*command, *properties], cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise ClusterError(f"Maven could not fetch {name}'s jars:\n{done.stdout[-2000:]}")
            Path(scratch, "jars").rename(folder)
    return sorted(folder.glob("*.jar"))


def _compile(sources: list[Path], jars: list[Path]) -> Path:
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]
    folder = jars[0].with_name(f"classes-{digest}")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            options = ["-proc:none", "-d", "classes", "-cp", os.pathsep.join(map(str, jars))]
            command = [program("javac"), *options, *map(str, sources)]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise ClusterError(f"javac failed:\n{done.stderr[-2000:]}")
            Path(scratch, "classes").rename(folder)
    return folder
