"""Taking turns between the sides of a benchmark, and printing their medians, spreads and ratios."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping


def timed(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(title: str, sides: Mapping[str, Callable[[], float]], against: list[str], runs: int) -> None:
    """Each side returns its records a second. They take turns, so that a slow minute slows them all."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(runs):
        for name, side in sides.items():
            rates[name].append(side())
    medians = {name: statistics.median(found) for name, found in rates.items()}
    print(f"\n{title}: records a second, median of {runs} (lowest to highest)")
    for name, found in rates.items():
        ratios = "".join(f"{medians[name] / medians[other]:10.2f} x {other}" for other in against)
        spread = f"({min(found):,.0f} to {max(found):,.0f})"
        print(f"  {name:<20}{medians[name]:>11,.0f} {spread:<26}{ratios}", flush=True)
