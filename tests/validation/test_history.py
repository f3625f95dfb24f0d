import dataclasses
import json
import subprocess
import sys
from pathlib import Path

from mlcompopt.toolchains.policy import Policy
from tests.run.reporting.kit import report

_FULL_DISK = """
import pathlib, resource, sys
from mlcompopt.validation.folder import ValidationFolder
from mlcompopt.validation.history import History
from tests.run.reporting.kit import report
from tests.validation.kit import snapshot

root = pathlib.Path(sys.argv[1])
history, log = History(ValidationFolder(root)), root / "validation.jsonl"
history.add(report(1, 9_500), snapshot(10, 1))
history.flush()
before, limits = log.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 100, limits[1]))
history.add(report(2, 9_000), snapshot(10, 2))
try:
    history.flush()
except OSError as error:
    print(error.filename, log.read_bytes() == before)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
history.add(report(3, 9_200), snapshot(10, 3))
history.flush()
"""


def test_a_full_disk_tears_no_line_and_loses_none(tmp_path):
    argv = [sys.executable, "-c", _FULL_DISK, tmp_path]
    shown = subprocess.check_output(argv, cwd=Path(__file__).parents[2], text=True)
    log = tmp_path / "validation.jsonl"
    assert shown == f"{log} True\n"
    lines = map(json.loads, log.read_text().splitlines())
    assert [(line["step"], line["best"]) for line in lines] == [(1, True), (2, True), (3, False)]
    assert Policy.load(tmp_path / "best_policy").step == 2


def test_the_best_is_chosen_with_the_worst_program_in_mind():
    def of(*linked):
        corpora = {str(n): report(0, size).corpora["app"] for n, size in enumerate(linked)}
        return dataclasses.replace(report(0, 0), corpora=corpora)

    steady = of(9_500, 9_900)
    assert steady.beats(of(9_100, 10_200)) and not of(9_100, 10_200).beats(steady)
    assert of(8_700, 10_200).beats(steady) and of(9_300, 10_000).beats(steady)
    assert not steady.beats(steady)
