import contextlib
import gc
import os
import tempfile
import threading

import psutil
import pytest

from mlcompopt.pool import LocalWorkerPool
from tests.pool.toolbox import Toolbox


def _holdings():
    descriptors = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            descriptors.add(os.readlink(f"/proc/self/fd/{name}") + name)
    return {*psutil.Process().children(recursive=True), *threading.enumerate(), *descriptors}


@pytest.fixture
def address():
    return None


@pytest.fixture
def make_pool(tmp_path_factory, monkeypatch):
    """Afterwards no process, thread, descriptor or temporary file may be left."""
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    before = _holdings()
    pools, processes = [], []

    def make(factory=Toolbox, count=2, timeout=None, fresh=False):
        pools.append(LocalWorkerPool(factory, count, timeout))
        return pools[-1]

    gc.disable()  # The collector must not be what closes a descriptor.
    try:
        yield make
        processes = set(psutil.Process().children(recursive=True)) - before
    finally:
        for pool in pools:
            pool.close()
        left = _holdings() - before
        gc.enable()
    assert not left
    assert not [process for process in processes if process.is_running()]
    assert not list(scratch.iterdir())
