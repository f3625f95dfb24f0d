"""Smaller binaries from a stock compiler, by search and with LLVM's ML inliner."""

from mlcompopt import _moved

_moved.install()
