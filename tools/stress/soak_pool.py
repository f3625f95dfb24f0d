"""Runs calls under random pauses, repins, cancellations and kills, and checks the books.

Prints Markdown. Exits with 1 if a call was lost, wrong or settled twice, or anything is left.
"""

import argparse
import collections
import contextlib
import functools
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time

import psutil

from mlcompopt.pool import CallTimeoutError, LocalWorkerPool, WorkerCrashError

IN_FLIGHT = 128
HUNG_SECONDS = 120
KINDS = {"echo": 9700, "large": 50, "child": 200, "fail": 48, "hang": 2}


class Tool:
    def work(self, kind, number, padding):
        if kind == "child":
            tempfile.mkdtemp()
            subprocess.run(["sh", "-c", "true & true"], start_new_session=number % 2, check=True)
        elif kind == "hang":
            subprocess.run(["sleep", "1000"], start_new_session=number % 2)
        elif kind == "fail":
            raise KeyError(number)
        return number, padding


class Soak:
    def __init__(self, pool, seed):
        self.pool, self.seed = pool, seed
        self.cancellable = {}
        self.settlements = collections.Counter()
        self.outcomes = collections.Counter()
        self.actions = collections.Counter()
        self.room = threading.Semaphore(IN_FLIGHT)
        self.lock = threading.Lock()
        self.done = threading.Event()

    def submit_all(self, calls):
        generator = random.Random(self.seed)
        for number, kind in enumerate(generator.choices(list(KINDS), KINDS.values(), k=calls)):
            if not self.room.acquire(timeout=HUNG_SECONDS):
                return
            target = generator.choice([self.pool, self.pool, *self.pool.workers])
            if number // 1000 % 2:  # Only a stretch of shared calls is sent ahead.
                target = self.pool
            padding = bytes(3 << 20 if kind == "large" else 0)
            call = target.submit(Tool.work, kind, number, padding)
            if kind != "hang":  # Those are left to time out.
                self.cancellable[number] = call
            call.add_done_callback(functools.partial(self.settle, kind, number, padding))
        all(self.room.acquire(timeout=HUNG_SECONDS) for _ in range(IN_FLIGHT))

    def settle(self, kind, number, padding, call):
        if call.cancelled():
            outcome = "cancelled"
        elif (error := call.exception()) is None:
            right = kind not in ("fail", "hang") and call.result() == (number, padding)
            outcome = "ok" if right else "wrong"
        elif kind == "fail" and isinstance(error, KeyError) and error.args == (number,):
            outcome = "error"
        else:
            names = {WorkerCrashError: "crash", CallTimeoutError: "timeout"}
            outcome = names.get(type(error), "wrong")
        if outcome == "wrong":
            print(f"Call {number} ({kind}) ended with {call.exception()!r}", file=sys.stderr)
        with self.lock:
            self.settlements[number] += 1
            self.outcomes[outcome] += 1
        self.cancellable.pop(number, None)
        self.room.release()

    def meddle(self, seed):
        generator = random.Random(seed)
        cpus = sorted(os.sched_getaffinity(0))
        weights = {"pause": 300, "repin": 300, "cancel": 390, "cancel_all": 3, "kill": 7}
        while not self.done.wait(generator.uniform(0, 0.006)):
            (action,) = generator.choices(list(weights), weights.values())
            target = generator.choice([self.pool, *self.pool.workers])
            if action == "pause":
                target.pause()
                time.sleep(generator.uniform(0, 0.002))
                target.resume()
            elif action == "repin":
                target.set_affinity(generator.sample(cpus, generator.randint(1, len(cpus))))
            elif action == "cancel":
                calls = list(self.cancellable.copy().values())
                if candidates := [call for call in calls if call.running()] or calls:
                    generator.choice(candidates).cancel()
            elif action == "cancel_all":
                self.pool.cancel_all()
            else:
                pid = generator.choice(self.pool.workers).pid
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim = psutil.Process(pid)
                    if psutil.Process() in victim.parents():
                        victim.send_signal(signal.SIGKILL)
            with self.lock:
                self.actions[action] += 1


def marked_processes(scratch):
    """Found by their environment, so that orphans count too."""
    everyone = psutil.process_iter(["environ"])
    return sum((p.info["environ"] or {}).get("TMPDIR", "").startswith(scratch) for p in everyone)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    started, descriptors = time.monotonic(), psutil.Process().num_fds()
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch
        with LocalWorkerPool(Tool, options.workers, timeout=0.5) as pool:
            soak = Soak(pool, options.seed)
            seeds = (options.seed + 1, options.seed + 2)
            meddlers = [threading.Thread(target=soak.meddle, args=[seed]) for seed in seeds]
            for thread in meddlers:
                thread.start()
            try:
                soak.submit_all(options.calls)
            finally:
                soak.done.set()
                for thread in meddlers:
                    thread.join()
            hung = options.calls - len(soak.settlements)
        stats = pool.stats()
        faults = {
            "Lost or hung": hung,
            "Settled twice": sum(count > 1 for count in soak.settlements.values()),
            "Wrong result": soak.outcomes["wrong"],
            "Miscounted in the pool's stats": sum(
                abs(count - soak.outcomes[name]) for name, count in stats.total.outcomes.items()
            ),
            "Processes left": marked_processes(scratch),
            "Threads left": threading.active_count() - 1,
            "Descriptors left": psutil.Process().num_fds() - descriptors,
            "Temporary files left": len(os.listdir(scratch)),
        }
    print(
        f"| Soak of {options.calls:,} calls on {options.workers} workers | Result |\n| --- | --- |"
    )
    print(f"| Time | {time.monotonic() - started:.0f} s |")
    for title, counts in (("Outcomes", soak.outcomes), ("Interference", soak.actions)):
        print(f"| {title} | {', '.join(f'{n:,} {name}' for name, n in counts.most_common())} |")
    print(f"| Workers replaced | {stats.replaced_workers} |")
    for name, count in faults.items():
        print(f"| {name} | {count} |")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
