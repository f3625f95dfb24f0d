"""Finds held-out modules that the policy is also trained on, whatever their names."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus, Module

_log = logging.getLogger(__name__)
_SAMPLED = 100
K = TypeVar("K", bound=Hashable)


class HeldOut:
    """The corpora to score, by distinct names, less what overlaps with training."""

    def __init__(self, corpora: Sequence[Corpus], training_corpora: Sequence[Corpus]) -> None:
        given = list({corpus.path: corpus for corpus in corpora}.values())
        if not given:
            raise UserError("There is no corpus to score. Give at least one.")
        kept = without_overlap(given, training_corpora)
        self.modules = sum(len(corpus.modules) for corpus in kept)
        self.overlapping = sum(
            len(a.modules) - len(b.modules) for a, b in zip(given, kept, strict=True)
        )
        depth = 1
        while len({corpus.path.parts[-depth:] for corpus in kept}) < len(kept):
            depth += 1
        named = {os.path.join(*corpus.path.parts[-depth:]): corpus for corpus in kept}
        self.corpora = dict(sorted(named.items(), key=lambda each: bool(each[1].program_name)))

    @functools.cached_property
    def unmodelled(self) -> list[str]:
        """What a sample of the modules without a link shows of their builds."""
        found = set()
        for corpus in (each for each in self.corpora.values() if not each.program):
            for module in corpus.modules[:: len(corpus.modules) // _SAMPLED + 1]:
                with contextlib.suppress(UserError):
                    found |= {"LTO"} if module.build_kind().has_lto else set()
                    found |= {"section flags"} if module.has_sections() else set()
        return sorted(found)


def without_overlap(corpora: Sequence[Corpus], training_corpora: Sequence[Corpus]) -> list[Corpus]:
    """Leaves out, with a warning, each module whose content is in a training corpus.

    Raises `UserError` if nothing remains of a corpus.
    """
    held = [module for corpus in corpora for module in corpus.modules]
    trained = [module for corpus in training_corpora for module in corpus.modules]
    # Each test is dearer than the last, and sees only the modules that have matched so far.
    tests: tuple[Callable[[Module], Hashable], ...] = (_size, _sample, Module.digest)
    for test in tests:
        ours = _group(held if trained else (), test)
        theirs = _group(trained if ours else (), test)
        common = ours.keys() & theirs.keys()
        held = [module for key in common for module in ours[key]]
        trained = [module for key in common for module in theirs[key]]
    overlap = set(held)
    return [_without(corpus, overlap) for corpus in corpora]


def _without(corpus: Corpus, overlap: set[Module]) -> Corpus:
    names = [module.name for module in corpus.modules if module in overlap]
    if not names:
        return corpus
    if len(names) == len(corpus.modules):
        raise UserError(
            f"Every module of {corpus.path} is also in the training data, so its score would say "
            "nothing about unseen code. Hold some modules out with `mlcompopt split`."
        )
    _log.warning(
        "%d of %d modules of %s are also in the training data, %s: %s",
        len(names),
        len(corpus.modules),
        corpus.path,
        "so its score is partly fitted" if corpus.program else "and are left out of the score",
        ", ".join(names[:5]) + (", ..." if names[5:] else ""),
    )
    kept = tuple(module for module in corpus.modules if module not in overlap)
    return corpus if corpus.program else dataclasses.replace(corpus, modules=kept)


def _group(modules: Sequence[Module], test: Callable[[Module], K]) -> dict[K, list[Module]]:
    groups: dict[K, list[Module]] = {}
    for module in modules:
        # An unreadable module is reported by whoever compiles it.
        with contextlib.suppress(OSError, UserError):
            groups.setdefault(test(module), []).append(module)
    return groups


def _size(module: Module) -> int:
    return os.stat(module.bitcode).st_size if module.bitcode else 0


def _sample(module: Module) -> tuple[int, int]:
    if module.bitcode is None:
        return 0, 0
    size = module.byte_size()
    with module.bitcode.open("rb", buffering=0) as file:
        return size, hash(os.pread(file.fileno(), 4096, size // 2))
