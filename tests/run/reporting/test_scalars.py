import subprocess
import sys

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mlcompopt.measure.report import Lead
from mlcompopt.run.reporting import Scalars
from tests.run.reporting.kit import report

_FULL_DISK = """
import pathlib, resource, sys
from mlcompopt.run.reporting import Scalars
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
with Scalars(pathlib.Path(sys.argv[1])) as scalars:
    for step in range(100):
        scalars.write("training", step, {"loss": 1.0})
assert not {"tensorflow", "matplotlib"} & sys.modules.keys()
"""


def test_tensorboard_reads_them_while_the_run_goes_on(tmp_path):
    with Scalars(tmp_path) as scalars:
        scalars.write("training", 9, {"step": 9, "loss": np.float32(0.5), "a": None, "b": "text"})
    with Scalars(tmp_path) as scalars:
        leads = {"builtin": Lead(0.25, 0.125, 0.5, 6, "modules")}
        scalars.write("validation", 7, report(7, 7_500, against=leads).to_json())
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    found = {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }
    assert [tag for tag in found if tag.startswith("training")] == ["training/loss"]
    assert found["validation/linked_reduction"] == [(7, 0.25)]
    assert found["validation/corpora/app/linked_reduction"] == [(7, 0.25)]
    assert found["validation/paused_seconds"] == [(7, 2.0)]
    assert found["validation/against/builtin/low"] == [(7, 0.125)]


def test_a_full_disk_warns_once_and_tensorflow_stays_out(tmp_path):
    done = subprocess.run([sys.executable, "-c", _FULL_DISK, tmp_path], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(b"TensorBoard gets no more") == 1
