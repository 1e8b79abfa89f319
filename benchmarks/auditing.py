"""The audit's time and memory: python -m benchmarks.auditing

Memory is the peak of the proportional set sizes of the caller and all its descendants, less the same peak
while a plain loader reads the same pipeline. Each figure is from a new interpreter. Needs Linux and psutil.
"""

import argparse
import contextlib
import subprocess
import sys
import time

import psutil

from safeloader import MultiProcessingReadingService, SafeDataLoader2, audit

from torchdata.datapipes.iter import IterableWrapper

MOST_MEGABYTES = 300
MOST_SLOWDOWN = 1.5  # Of the time for one sample, from the smallest size to the largest.


def record(number):
    return {"id": number, "text": f"sample {number}"}


def work(mode, samples):
    pipe = IterableWrapper(range(samples)).shuffle().sharding_filter().map(record)
    service = MultiProcessingReadingService(2, "fork")
    start = time.perf_counter()
    if mode == "audit":
        report = audit(pipe, service, limit=samples, progress=False, resume=None)
        assert report.ok, report
        assert not report.unchecked, report
    else:
        with SafeDataLoader2(pipe, reading_service=service) as loader:
            assert sum(1 for _ in loader) == samples
    print(time.perf_counter() - start)


def measure(mode, samples):
    """Seconds, and the peak in megabytes."""
    command = [sys.executable, "-m", "benchmarks.auditing", "--only", mode, "--samples", str(samples)]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.05)
        return float(process.stdout.read()), peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--only", choices=("audit", "loader"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        return work(arguments.only, *arguments.samples)
    print("| Samples | Seconds | Microseconds a sample | MB beyond the pipeline's own |\n|---|---|---|---|")
    paces, extras = [], []
    for samples in sorted(arguments.samples):
        seconds, peak = measure("audit", samples)
        paces.append(seconds / samples * 1e6)
        extras.append(peak - measure("loader", samples)[1])
        print(f"| {samples:,} | {seconds:.1f} | {paces[-1]:.0f} | {extras[-1]:.0f} |", flush=True)
    return int(max(extras) >= MOST_MEGABYTES or paces[-1] > MOST_SLOWDOWN * paces[0])


if __name__ == "__main__":
    sys.exit(main())
