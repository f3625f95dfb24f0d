"""Divides a corpus into disjoint parts with a like mix of small and large modules."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_json
from mlcompopt.corpus.jobs import Progress
from mlcompopt.corpus.modules import Module
from mlcompopt.corpus.reader import Corpus
from mlcompopt.corpus.writer import claim_folder, remove_corpus, write_subset

RECORD = "split.json"


def split(
    corpus: Corpus,
    output_dir: Path,
    *,
    validation: float,
    test: float,
    seed: int,
    progress: Progress | None = None,
) -> dict[str, list[Module]]:
    """Writes `train`, `validation` and `test` under `output_dir`, less any whose share is 0."""
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise UserError(
            f"Fractions of {validation} for validation and {test} for test don't work. "
            "Neither may be negative, and together they must be under 1."
        )
    shares = {"validation": validation, "test": test}
    folders = {name: output_dir.absolute() / name for name in ("train", *shares)}
    if any(corpus.path.resolve().is_relative_to(f.resolve()) for f in folders.values()):
        raise UserError(
            f"Splitting into {output_dir} would overwrite the input. Give a new folder."
        )

    groups = _identical_groups(corpus.modules, progress)
    counts = {name: max(1, round(share * len(groups))) for name, share in shares.items() if share}
    counts = {"train": len(groups) - sum(counts.values()), **counts}
    if counts["train"] < 1:
        raise UserError(
            f"{corpus.path} has too few distinct modules ({len(groups)}) to leave any for "
            "training. Lower the fractions, or train on it whole."
        )
    parts = _deal(groups, counts, random.Random(seed))

    claim_folder(output_dir, RECORD)
    # All old parts go first, so that an interruption can't leave parts of two splits.
    for folder in folders.values():
        remove_corpus(folder)
    for name, modules in parts.items():
        write_subset(corpus, modules, folders[name])
    write_json(output_dir / RECORD, {"version": 1, "seed": seed, **shares})
    return parts


def _identical_groups(modules: Sequence[Module], progress: Progress | None) -> list[list[Module]]:
    """The modules grouped by content, in an order of size that their listing doesn't affect."""
    groups = defaultdict(list)
    for done, module in enumerate(modules, 1):
        for path in module.files:
            if not path.is_file():
                raise UserError(f"{path} is missing. `mlcompopt check` lists all such files.")
        groups[module.byte_size(), module.digest()].append(module)
        if progress:
            progress(done, len(modules))
    return [groups[key] for key in sorted(groups)]


def _deal(
    groups: Sequence[Sequence[Module]], counts: Mapping[str, int], rng: random.Random
) -> dict[str, list[Module]]:
    """A part of n groups takes one from a random place in each nth of the range of sizes."""
    places = sorted(
        ((stratum + rng.random()) / count, name)
        for name, count in counts.items()
        for stratum in range(count)
    )
    parts: dict[str, list[Module]] = {name: [] for name in counts}
    for (_, name), group in zip(places, groups, strict=True):
        parts[name] += group
    return {name: sorted(part, key=lambda module: module.name) for name, part in parts.items()}
