"""The commands as functions, as a notebook calls them."""

import shlex
import subprocess
import sys

import pytest

from tests.projects import size

_SCRIPT = """
import sys
from mlcompopt import api

source, link = sys.argv[1:]
corpus = api.extract(source, "corpus", link_command=link)
QUICK = "Search.rounds = 2", "Collection.rounds = 0", "WarmStart.thresholds = []"
quick = {"workers": api.Workers(1), "gin": [*QUICK]}
shrunk = api.shrink(corpus, "shrunk", network=False, **quick)
scored = api.evaluate(corpus, "shrunk/best_policy", **quick)
trained = api.train(corpus, "trained", **quick)
print(*(r.sizes.policy_linked_size for r in (shrunk, scored, trained)))
"""


@pytest.mark.thorough
def test_extracts_shrinks_evaluates_and_trains(built, tmp_path):
    project = built("full")
    argv = [sys.executable, "-c", _SCRIPT, project.folder, shlex.join(project.link)]
    shrunk, scored, trained = map(int, subprocess.check_output(argv, cwd=tmp_path).split())
    assert shrunk == scored < size(project.app) >= trained
