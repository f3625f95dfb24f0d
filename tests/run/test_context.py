import json
import subprocess
import sys
import time

import pytest

from mlcompopt.api import validation
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import open_corpus
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.optimizers.protocol import Budget
from mlcompopt.pool import LocalWorkerPool
from mlcompopt.run.context import RunContext
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.reporting import print_next_step, print_summary
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.policy import Policy
from mlcompopt.validation.history import read_reports
from tests.validation.kit import snapshot

GOOD, BAD = 10, 10**6

_NOTEBOOK = """
import sys, gin
from mlcompopt.api.training import Run
from mlcompopt.toolchains.llvm.clang import find_toolchain
gin.bind_parameter("Collection.rounds", 3)
run = Run(None, find_toolchain("wheel"), [], [], [], 1, 0, None)
print(run.collection.rounds, run.collection.modules_per_round, "tensorflow" in sys.modules)
"""


class NoRoom(BuildWorker):
    def replay(self, job, network):
        if network is None:
            return super().replay(job, network)
        raise OSError(28, "No space left on device", "/scratch")


@pytest.fixture
def search(wheel, tmp_path, monkeypatch):
    """Publishes one policy in a run, and gives the round that is then the best."""
    only_rival = {"no policy": wheel.empty_policy("plain")}
    monkeypatch.setattr(validation, "_rivals", lambda *_: only_rival)

    def run(policy, held_out, compiler=BuildWorker):
        def make_pool(*_):
            return LocalWorkerPool(compiler, count=1)

        corpora = [open_corpus(path) for path in held_out]
        with (
            RunFolder(tmp_path).claim() as folder,
            RunContext(
                folder, make_pool, wheel, None, corpora, Budget(0, time.monotonic())
            ) as context,
        ):
            if corpora:
                validation.validate_held_out(context, corpora, Objective())
            context.publish(policy)
            context.describe(stop_reason="rounds")
            context.await_validation()
            context.finish()
        return Policy.load(folder.best_policy).step

    return run


def test_a_resume_without_validation_loses_no_best_and_claims_no_gain(
    search, held_out_corpus, tmp_path, capsys, caplog
):
    assert search(snapshot(GOOD, 1), [held_out_corpus]) == 1
    assert json.loads((tmp_path / "stats.json").read_text())["pools"]["validation"]
    assert search(snapshot(BAD, 2), []) == 2
    assert "earlier_best/round-1-" in caplog.text
    print_summary(tmp_path)
    print_next_step(tmp_path)
    said = capsys.readouterr().out
    assert "There was no validation" in said and "%" not in said
    assert f"mlcompopt evaluate --policy_path={tmp_path}/best_policy" in said
    assert search(snapshot(BAD, 2), [held_out_corpus]) == 1


def test_a_full_disk_in_the_last_validation_is_named_and_can_be_mended(
    search, held_out_corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(faults, "RETRY_SECONDS", 0)
    with pytest.raises(UserError, match="/scratch: No space left"):
        search(snapshot(GOOD, 1), [held_out_corpus], NoRoom)
    assert [report.role for report in read_reports(tmp_path)] == ["no policy"]
    search(snapshot(GOOD, 1), [held_out_corpus])
    assert [(r.step, r.best) for r in read_reports(tmp_path) if r.is_snapshot] == [(1, True)]


def test_a_run_gets_its_defaults_without_the_command_line():
    assert subprocess.check_output([sys.executable, "-c", _NOTEBOOK], text=True) == "3 8 False\n"
