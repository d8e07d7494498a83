"""Times rivals side by side, and reports them as Markdown or JSON.

    rows = compare("adapt_head 5-way", {"ours": ours, "plain": plain}, device)
    report(rows, device, json_path)

Check that the rivals agree before timing them. Put ours first: the others are given as multiples of it.
"""

import argparse
import ctypes
import dataclasses
import gc
import importlib.metadata
import json
import math
import os
import platform
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch

from dist_msml.core.hardware import torch_settings
from dist_msml.core.process import keep_freed_memory

Work = Callable[[], object]


def sized[T](full: T, rehearsed: T) -> T:
    """With BENCHMARK_REHEARSAL=1 a suite runs fewer and smaller cases, whose times mean nothing."""
    return rehearsed if os.environ.get("BENCHMARK_REHEARSAL") else full


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    rival: str
    median_ms: float
    spread: float  # the interquartile range, as a share of the median
    ratio: float  # its time over the first rival's: the median over the rounds
    peak_mb: float | None  # beyond what was held before the call
    rounds: int
    share_of_peak: float | None = None


def compare(
    work: str,
    rivals: Mapping[str, Work],
    device: torch.device | str,
    *,
    rounds: int = 7,
    warmup: int = 1,
    sample_seconds: float = 0.02,
) -> list[Row]:
    """Time the rivals in turn, round after round, so that a busy machine slows them alike.

    Each is first called `warmup` times, then once for its peak memory. A quick one is repeated within
    each round until that takes `sample_seconds`. With no `rounds`, that one call is what is timed.
    """
    device = torch.device(device)
    rounds, warmup, sample_seconds = sized(
        (rounds, warmup, sample_seconds), (min(rounds, 1), min(warmup, 1), 0)
    )
    peaks, calls = {}, {}
    samples: dict[str, list[float]] = {}
    for name, run in rivals.items():
        for _ in range(warmup):
            run()
        peaks[name], once = _peak_and_seconds(run, device)
        samples[name] = [] if rounds else [once]
        if once < sample_seconds:  # a single call on trimmed memory is no guide to a quick one's time
            once = seconds(run, device, calls=3)
        calls[name] = math.ceil(sample_seconds / once) if sample_seconds else 1
    for _ in range(rounds):
        for name, run in rivals.items():
            samples[name].append(seconds(run, device, calls[name]))
    first = next(iter(samples.values()))
    rows = []
    for name, times in samples.items():
        low, median, high = statistics.quantiles(times, method="inclusive") if rounds > 1 else times * 3
        ratio = statistics.median(own / base for own, base in zip(times, first, strict=True))
        rows.append(Row(work, name, median * 1e3, (high - low) / median, ratio, peaks[name], len(times)))
    return rows


def seconds(run: Work, device: torch.device, calls: int = 1) -> float:
    """The mean time of a call, including the device's share."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    _synchronize(device)
    return (time.perf_counter() - start) / calls


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _peak_and_seconds(run: Work, device: torch.device) -> tuple[float | None, float]:
    """One call's peak in MB: of tensors on a GPU, and of resident memory on a CPU under Linux."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        took = seconds(run, device)
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6, took
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the call reuses freed pages, and seems to need none
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        return None, seconds(run, device)
    before = _high_water_mark()
    took = seconds(run, device)
    return max(0, _high_water_mark() - before) / 1e6, took


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def environment(device: torch.device | str) -> dict[str, str]:
    """The hardware and the versions that a figure belongs to."""
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    found = {
        "cpu": f"{models[0] if models else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": str(torch.get_num_threads()),
    }
    if torch.device(device).type == "cuda":
        found |= {"gpu": torch.cuda.get_device_name(device), "cuda": str(torch.version.cuda)}
    found |= {"python": platform.python_version(), "torch": str(torch.__version__)}
    return found | {
        package.name: package.version for package in importlib.metadata.distributions(name="triton")
    }


def describe(device: torch.device | str) -> str:
    return ", ".join(f"{key} {value}" for key, value in environment(device).items())


def report(rows: Iterable[Row], device: torch.device | str, json_path: Path | None = None) -> None:
    """Print a table, and append each row to `json_path`, as the rows come: a failure later loses none."""
    setting = environment(device)
    print(describe(device), end="\n\n")
    print("| work | rival | median ms | spread | ratio | peak MB | share of peak rate |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for row in rows:
        median = f"{row.median_ms:,.0f}" if row.median_ms >= 100 else f"{row.median_ms:.3g}"
        peak = "" if row.peak_mb is None else f"{row.peak_mb:,.0f}"
        share = "" if row.share_of_peak is None else f"{row.share_of_peak:.0%}"
        cells = row.work, row.rival, median, f"{row.spread:.0%}", f"{row.ratio:.2f}x", peak, share
        print("|", " | ".join(cells), "|", flush=True)
        if json_path:
            json_path.parent.mkdir(parents=True, exist_ok=True)
            with json_path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(dataclasses.asdict(row) | setting) + "\n")


def run_suites(
    suites: Mapping[str, Callable[[torch.device], Iterable[Row]]], description: str | None
) -> None:
    """A benchmark's command line. All rivals get the trainer's allocator setting."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)}; all by default"
    )
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="append the rows to this file")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(suites):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    keep_freed_memory()
    failed = False
    for name in options.suites or suites:
        print(f"timing {name} ...", file=sys.stderr)
        try:
            with torch_settings(options.device, exact=True, deterministic=False):
                report(suites[name](options.device), options.device, options.json)
        except (Exception, SystemExit):
            traceback.print_exc()
            failed = True
    sys.exit(failed)
