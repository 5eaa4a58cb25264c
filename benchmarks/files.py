"""The files command beside its peers: `python -m benchmarks.files`. Each figure times a whole process."""

import argparse
import compileall
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dedup_transforms
from benchmarks.files_peers import PEERS
from benchmarks.workload import LATENESS_S

FILES = [sys.executable, "-m", "dedup_transforms", "files", "--key", "id"]
RUNNERS = {"inline": [], "on Beam": ["--runner", "FnApiRunner"]}
DUCKDB = "DuckDB DISTINCT ON"
SLOW_SIDES = ("on Beam", "plain loop", "PySpark")
FORMATS = {"JSON Lines": ".jsonl", "CSV": ".csv", "Parquet": ".parquet"}
OPEN_FILES = 1_024


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    peak_bytes: float


def run(command: Sequence[object], prepare: Callable[[], None] | None = None) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, preexec_fn=prepare)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def data_step(*words: object) -> bytes:
    return subprocess.check_output([sys.executable, "-m", "benchmarks.files_data", *map(str, words)])


def measure(side: str, source: Path, tally: bytes, prepare: Callable[[], None] | None = None) -> Cost:
    """Returns only once the side's unique ids have proved to be the right ones."""
    with tempfile.TemporaryDirectory() as folder:
        if side in PEERS:
            cost = run([sys.executable, "-m", "benchmarks.files_peers", side, source, folder])
        else:
            timing = ["--time", "time", "--allowed-lateness", f"{LATENESS_S}s"]
            cost = run([*FILES, source, *timing, "--output", folder, *RUNNERS[side]], prepare)
        if data_step("tally", *Path(folder).glob("unique.*"), *Path(folder).glob("unique/*.json")) != tally:
            sys.exit(f"{side} did not keep one record for each id of {source.name}")
    return cost


def take_turns(
    title: str, sides: Mapping[str, Callable[[], Cost]], args: argparse.Namespace, count: int = 0
) -> dict[str, Cost]:
    """Prints a table, and returns each side's medians."""
    print(f"\n{title}", flush=True)
    costs: dict[str, list[Cost]] = {name: [] for name in sides}
    for turn in range(max(args.runs, args.slow_runs)):
        for name, side in sides.items():
            if turn < (args.slow_runs if name.startswith(SLOW_SIDES) else args.runs):
                costs[name].append(side())
    medians = {name: Cost(*map(statistics.median, zip(*each, strict=True))) for name, each in costs.items()}
    for name, cost in medians.items():
        spread = f"({min(costs[name]).seconds:.2f} to {max(costs[name]).seconds:.2f})"
        rate = f"{count / cost.seconds:10,.0f} records/s" if count else ""
        usage = f"{cost.processor_seconds:6.2f} s of processor {cost.peak_bytes / 2**20:5.0f} MB"
        # PySpark's JVM outlives the process that is measured.
        print(f"  {name:32}{cost.seconds:6.2f} s {spread} {rate}", "" if "PySpark" in name else usage)
    return medians


def print_ratio(medians: Mapping[str, Cost], one: str, other: str) -> None:
    if one in medians and other in medians:
        wall, processor, _ = (b / a for a, b in zip(medians[one], medians[other], strict=True))
        by_processor = "" if "PySpark" in other else f"; {processor:.2f} by processor time"
        print(f"  {one}: {wall:.2f} times the speed of {other}{by_processor}")


def installed(*peers: str) -> list[str]:
    missing = [name for name in peers if not importlib.util.find_spec(PEERS[name][1])]
    for name in missing:
        print(f"{name} is left out: install the extra `bench`")
    return [name for name in peers if name not in missing]


def compare(
    sides: Sequence[str], count: int, folder: Path, args: argparse.Namespace, workload: str = "10% retries"
) -> dict[str, Cost]:
    source = folder / "events.jsonl"
    tally = data_step("make", count, workload, source)
    work = {side: partial(measure, side, source, tally) for side in sides}
    medians = take_turns(f"{count:,} records of JSON Lines, {workload}", work, args, count)
    for pair in (("inline", "plain loop"), ("on Beam", "plain loop"), ("on Beam", "PySpark")):
        print_ratio(medians, *pair)
    return medians


def formats(folder: Path, args: argparse.Namespace) -> None:
    sources = {name: folder / f"events{suffix}" for name, suffix in FORMATS.items()}
    tally = data_step("make", args.records, "10% retries", *sources.values())
    sides = ["inline", *installed(DUCKDB)]
    work = {
        f"{side}, {name}": partial(measure, side, sources[name], tally) for name in FORMATS for side in sides
    }
    medians = take_turns(f"{args.records:,} records in each format", work, args, args.records)
    for name in FORMATS:
        print_ratio(medians, f"inline, {name}", f"{DUCKDB}, {name}")
    print_ratio(medians, "inline, Parquet", "inline, JSON Lines")


def peers(folder: Path, args: argparse.Namespace) -> None:
    compare([*RUNNERS, *installed("plain loop", "PySpark")], args.records, folder, args)


def workloads(folder: Path, args: argparse.Namespace) -> None:
    compare([*RUNNERS, "plain loop"], args.workload_records, folder, args, "no retries")
    compare([*RUNNERS, "plain loop"], args.workload_records, folder, args, "90% retries")
    compare([*RUNNERS], args.workload_records, folder, args, "one hot key")  # the loop would emit it again


def scale(folder: Path, args: argparse.Namespace) -> None:
    small, large = (compare([*RUNNERS], args.scale_records * times, folder, args) for times in (1, 10))
    for side in RUNNERS:
        slower, _, larger = (after / before for before, after in zip(small[side], large[side], strict=True))
        print(f"  {side}: ten times the input takes {slower:.1f} times the time and {larger:.2f} the memory")


def small_files(folder: Path, args: argparse.Namespace) -> None:
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    work = {}
    for count in (args.files // 4, args.files):
        (own := folder / str(count)).mkdir()
        tally = data_step("make_small_files", count, own)
        work[f"{count:,} files"] = partial(measure, "inline", own / "*.jsonl", tally, limit)
    title = f"Small files, merged by time within a limit of {OPEN_FILES:,} open files"
    few, many = take_turns(title, work, args).values()
    print(f"  four times the files take {many.seconds / few.seconds:.1f} times the time")


def keys(folder: Path, args: argparse.Namespace) -> None:
    source = folder / "keys.csv"
    data_step("make_keys", args.keys, source)
    print(f"\nPeak memory, start-up included, of a run that ends with {args.keys:,} keys", flush=True)
    timed = ["--time", "time", "--allowed-lateness", f"{args.keys}ms", "--state", folder / "state"]
    for name, flags in {"with no time": [], "with --time and --state": timed}.items():
        with tempfile.TemporaryDirectory() as output:
            cost = run([*FILES, source, *flags, "--output", output])
            if json.loads(Path(output, "summary.json").read_text())["unique"] != args.keys:
                sys.exit(f"the run {name} did not keep every record")
        print(f"  {name:32}{cost.seconds:6.2f} s {cost.peak_bytes / args.keys:6.1f} bytes a key", flush=True)


def start_up(folder: Path, args: argparse.Namespace) -> None:
    compare([*RUNNERS], 10, folder, args)


def main() -> None:
    parts = {
        part.__name__.replace("_", "-"): part
        for part in (formats, peers, workloads, scale, small_files, keys, start_up)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--records", type=int, default=1_000_000, help="for formats and peers")
    parser.add_argument("--workload-records", type=int, default=500_000)
    parser.add_argument("--scale-records", type=int, default=200_000, help="against ten times as many")
    parser.add_argument("--files", type=int, default=5_000, help="against a quarter as many")
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--slow-runs", type=int, default=1, help=f"for {', '.join(SLOW_SIDES)}")
    parser.add_argument("--one-core", action="store_true", help="for every side")
    args = parser.parse_args()
    if args.one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    compileall.compile_dir(dedup_transforms.__path__[0], quiet=1)  # as pip does, and has for the peers
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), args)


if __name__ == "__main__":
    main()
