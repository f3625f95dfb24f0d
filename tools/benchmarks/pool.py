"""Measures LocalWorkerPool beside concurrent.futures, loky and pebble, and prints Markdown.

Needs the `benchmark` extra and a quiet machine. Takes about three minutes; --quick, some seconds.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import gc
import multiprocessing
import statistics
import subprocess
import time
from pathlib import Path

import loky
import numpy as np
import pebble
import psutil

from mlcompopt.pool import LocalWorkerPool

WORKERS = 2


def echo(value):
    return value


class Tool:
    def echo(self, value):
        return value

    def spin(self):
        subprocess.run(["sh", "-c", "while :; do :; done"])


def contenders(stack):
    """Each is a function from a value to the future of its echo."""
    spawn = multiprocessing.get_context("spawn")
    ours = stack.enter_context(LocalWorkerPool(Tool, WORKERS))
    standard = stack.enter_context(concurrent.futures.ProcessPoolExecutor(WORKERS, spawn))
    lokys = stack.enter_context(loky.ProcessPoolExecutor(WORKERS))
    pebbles = stack.enter_context(pebble.ProcessPool(WORKERS, context=spawn))
    return {
        "mlcompopt": functools.partial(ours.submit, Tool.echo),
        "concurrent.futures": functools.partial(standard.submit, echo),
        "loky": functools.partial(lokys.submit, echo),
        "pebble": lambda value: pebbles.schedule(echo, [value]),
    }


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def round_trip(submit, value, repeats):
    return statistics.median(seconds(lambda: submit(value).result()) for _ in range(repeats))


def burst(submit, calls):
    for future in [submit(None) for _ in range(calls)]:
        future.result()


def compare(scale):
    array = np.ones(64 << 20, np.uint8)
    with contextlib.ExitStack() as stack:
        pools = contenders(stack)
        results = {name: [] for name in pools}
        calls = int(10_000 * scale)
        for _ in range(6 if scale == 1 else 2):  # In turns, so that noise hits them all alike.
            for name, submit in pools.items():
                rate = calls / seconds(functools.partial(burst, submit, calls))
                trip = round_trip(submit, None, calls // 10)
                results[name].append((trip, rate, round_trip(submit, array, 2)))
    print(f"| Pool of {WORKERS} | No-op round trip | Calls per second | Echo of 64 MiB |")
    print("| --- | ---: | ---: | ---: |")
    for name, (_warm_up, *rows) in results.items():
        trip, rate, large = np.median(rows, axis=0)
        print(f"| {name} | {trip * 1e6:.0f} µs | {rate:,.0f} | {large * 1e3:.0f} ms |")
    ours, *others = (np.array(rows[1:]) ** [-1, 1, -1] for rows in results.values())
    ratios = (ours / np.max(others, axis=0)).T
    cells = [f"{np.median(each):.2f} ({each.min():.2f} to {each.max():.2f})" for each in ratios]
    print(f"| our speed over the best other's (range) | {' | '.join(cells)} |")


def cpu_percent(duration):
    """Of this process and its descendants, from the scheduler's nanosecond counts."""
    children = psutil.Process().children(recursive=True)

    def used():
        counts = [Path(f"/proc/{child.pid}/schedstat").read_text() for child in children]
        return time.process_time() + sum(int(count.split()[0]) for count in counts) / 1e9

    before = used()
    time.sleep(duration)
    return f"{100 * (used() - before) / duration:.2f}% of a CPU"


def alone(scale):
    with LocalWorkerPool(Tool, WORKERS, timeout=3600) as pool:
        yield "Idle pool", cpu_percent(5 * scale)
        worker = pool.workers[0]
        worker.submit(Tool.spin)
        while not psutil.Process(worker.pid).children():
            time.sleep(0.01)
        pauses = []
        for _ in range(int(2000 * scale)):
            pauses.append(seconds(worker.pause))
            worker.resume()
            time.sleep(0.002)
        p50, p99 = np.percentile(pauses, [50, 99]) * 1e3
        yield "Pausing a worker with a running child", f"p50 {p50:.2f} ms, p99 {p99:.2f} ms"
        pool.pause()
        yield "Paused pool", cpu_percent(5 * scale)
        pool.cancel_all()
        pool.resume()

        submit = functools.partial(pool.submit, Tool.echo)
        resident = []
        for _ in range(int(1000 * scale)):
            burst(submit, 1000)
            resident.append(psutil.Process().memory_info().rss / 2**20)
        tenth = len(resident) // 10
        yield (
            f"Resident memory after {tenth * 1000:,} and {len(resident) * 1000:,} calls",
            f"{resident[tenth - 1]:.1f} and {resident[-1]:.1f} MiB",
        )

        def queue_and_drain(count):
            pool.pause()
            calls = [submit(None) for _ in range(count)]
            pool.resume()
            concurrent.futures.wait(calls)

        for count in (int(10_000 * scale), int(100_000 * scale)):
            gc.collect()
            each = seconds(functools.partial(queue_and_drain, count)) / count
            yield f"{count:,} calls, all queued first", f"{each * 1e6:.0f} µs each"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a twentieth of the work")
    scale = 0.05 if parser.parse_args().quick else 1
    rows = list(alone(scale))
    compare(scale)
    print("\n| mlcompopt alone | Result |\n| --- | --- |")
    for name, result in rows:
        print(f"| {name} | {result} |")


if __name__ == "__main__":
    main()
