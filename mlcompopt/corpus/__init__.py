"""Corpora of LLVM bitcode modules, in the format of LLVM's mlgo-utils.

This level only reads. `extract`, `split`, `check` and `demo` are imported by those who need them.
"""

from mlcompopt.corpus.command import Command, FlagEdits
from mlcompopt.corpus.reader import Corpus, Module, open_corpus

__all__ = ["Command", "Corpus", "FlagEdits", "Module", "open_corpus"]
