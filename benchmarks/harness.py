"""Fresh processes, interleaved rounds and tables."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import time

# Each measurement is forked from a server that has only done the imports.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["safeloader", "benchmarks.loaders"])
_KEPT = []


def in_fresh_processes(function, *calls):
    """`function(*arguments)` for each of `calls`, at once, each in a new process."""
    running = []
    try:
        for arguments in calls:
            receiver, sender = CONTEXT.Pipe(duplex=False)
            process = CONTEXT.Process(target=_report, args=(function, arguments, sender))
            process.start()
            sender.close()
            running.append((process, receiver))
        if not all(receiver.poll(120) for _, receiver in running):
            raise TimeoutError(f"{function.__name__}{calls[0]} hung")
        return [receiver.recv() for _, receiver in running]
    finally:
        for process, _ in running:  # Not a shutdown: upstream's can hang after a `break`.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def keep(*objects):
    """Save them from being finalised before the process is killed."""
    _KEPT.extend(objects)


def _report(function, arguments, sender):
    os.setpgid(0, 0)
    sender.send(function(*arguments))
    signal.pause()


def fresh(function, *arguments):
    return in_fresh_processes(function, arguments)[0]


def interleaved(rounds, contenders, measure):
    """Each contender's results. They take turns, starting with a different one in each round."""
    results = {name: [] for name in contenders}
    for turn in range(rounds):
        for index in range(len(contenders)):
            name = contenders[(index + turn) % len(contenders)]
            results[name].append(measure(name))
    return results


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def ratios(ours, theirs):
    return [mine / other for mine, other in zip(ours, theirs, strict=True)]


def spread(values, pattern=",.2f"):
    """The median, then the lowest and highest."""
    return f"{statistics.median(values):{pattern}} ({min(values):{pattern}}-{max(values):{pattern}})"


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
