"""A worker that can do, and get wrong, everything that the tests need. Quick to import."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from mlcompopt.pool import CancellationManager

# Shells that count their work in a file, since a paused `sleep` would still run out.
TICK = 'while :; do echo >> "$0"; sleep 0.01; done'
FAMILY = f"sh -c '{TICK}' \"$0\" & wait"


class Refusal(Exception):
    pass


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def refuse():
    raise Refusal("not today")


def segfault():
    ctypes.string_at(0)


def get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def exit_at_once():
    os._exit(7)


class OnUnpickling:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        return self.action, ()


class OnPickling(OnUnpickling):
    def __reduce__(self):
        return self.action()


class Unprintable:
    def __repr__(self):
        os._exit(99)  # Not an exception, which something might swallow.

    __str__ = __repr__


class Toolbox:
    def __init__(self):
        self.total = 0
        self.server = None

    def echo(self, value):
        return value

    def add(self, amount=1):
        self.total += amount
        return self.total

    def run(self, function, *args):
        return function(*args)

    def pid(self):
        return os.getpid()

    def modules(self):
        return set(sys.modules)

    def burn(self, seconds):
        started = time.process_time()
        while time.process_time() - started < seconds:
            pass

    def burn_in_child(self, seconds):
        code = f"import time\nwhile time.process_time() < {seconds}: pass"
        subprocess.run([sys.executable, "-S", "-c", code], check=True)

    def wait_for(self, path):
        Path(f"{path}.waiting").touch()
        while not os.path.exists(path):
            time.sleep(0.005)
        return "released"

    def tick(self, path, how="plain"):
        """Never returns. A grandchild does the ticking."""
        command = ["sh", "-c", FAMILY, path]
        if how == "managed":
            with CancellationManager.current().popen(command) as process:
                process.wait()
        elif how == "daemon":
            subprocess.run(["sh", "-c", f"({TICK}) &", path], start_new_session=True)
            threading.Event().wait()
        else:
            subprocess.Popen(command, start_new_session=how == "session").wait()

    def tick_in_threads(self, path):
        threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
        code = (
            "import sys, threading, time\n"
            "threading.Thread(target=time.sleep, args=[1000]).start()\n"
            "open(sys.argv[1], 'w').write('x')"
        )
        subprocess.run([sys.executable, "-S", "-c", code, path], start_new_session=True)

    def spawn_rapidly(self, path):
        def spawn(**options):
            while not manager.cancelled:
                subprocess.run(["sh", "-c", '(echo >> "$0") & echo >> "$0"', path], **options)

        manager = CancellationManager.current()
        thread = threading.Thread(target=spawn, kwargs={"start_new_session": True})
        thread.start()
        try:
            spawn()
        finally:
            thread.join()

    def ignore_cancellation(self, path):
        while True:
            try:
                self.tick(path)
            except BaseException:
                continue

    def start_server(self):
        self.server = subprocess.Popen(["sleep", "1000"])

    def stop_server(self):
        alive = self.server.poll() is None
        self.server.kill()
        self.server.wait()
        return alive

    def read(self, nested):
        path = nested["files"][0].path
        return str(path), path.read_bytes()
