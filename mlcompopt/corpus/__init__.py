"""From a build to a corpus: a graph of steps, with all that they read.

This level only reads. `extract`, `split`, `check` and `demo` are imported by those who need them.
"""

from mlcompopt.corpus.command import FlagEdits
from mlcompopt.corpus.modules import Module
from mlcompopt.corpus.reader import Corpus, open_corpus, open_programs

__all__ = ["Corpus", "FlagEdits", "Module", "open_corpus", "open_programs"]
