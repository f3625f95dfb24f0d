"""Each command with its flags as arguments. `gin` takes bindings such as `Search.rounds = 9`."""

import os
from collections.abc import Sequence
from pathlib import Path

from mlcompopt.api.resources import Workers, open_corpora
from mlcompopt.base import config
from mlcompopt.base.errors import UserError
from mlcompopt.corpus.builds import extract_build, toolchain_for
from mlcompopt.measure import scoring as validation
from mlcompopt.measure.report import Report
from mlcompopt.measure.worker.checking import Check
from mlcompopt.optimizers import gradient as training
from mlcompopt.optimizers import search as shrinking
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.policy import Policy

Place = str | os.PathLike[str]
Places = Place | Sequence[Place]

_LOCAL = Workers()


def extract(
    compile_commands: Place,
    output_dir: Place,
    *,
    program: Place | None = None,
    link_command: str | None = None,
    opt_level: str | None = None,
    clang_path: str | None = None,
) -> Path:
    """Makes a corpus, and returns its folder. Its extraction.json says what was skipped."""
    result = extract_build(
        Path(compile_commands),
        Path(output_dir),
        program=None if program is None else Path(program),
        link_command=link_command,
        opt_level=opt_level,
        clang_path=clang_path,
    )
    if not result.modules:
        first = result.skipped[0]
        raise UserError(f"No entry gave a module. {first.file}: {first.reason}")
    return Path(output_dir)


def shrink(
    data_path: Place,
    root_dir: Place,
    *,
    check_command: str | None = None,
    time_budget: float = 600,
    exempt_functions: Sequence[str] = (),
    exempt_files: Sequence[str] = (),
    experimental: bool = False,
    network: bool = True,
    policy_path: Place | None = None,
    seed: int = 0,
    clang_path: str | None = None,
    workers: Workers = _LOCAL,
    gin: Sequence[str] = (),
) -> Report | None:
    """Searches, and returns the report of `root_dir/best_policy`."""
    config.load(bindings=gin)
    (corpus,) = open_corpora([data_path])
    toolchain = toolchain_for([corpus], clang_path)
    request = shrinking.Shrinking(
        root_dir=Path(root_dir).absolute(),
        toolchain=toolchain,
        corpus=corpus,
        time_budget=time_budget,
        cpus=workers.cpu_plan(),
        seed=seed,
        check=None if check_command is None else Check.parse(check_command),
        experimental=experimental,
        network=network,
        exempt_functions=exempt_functions,
        exempt_files=exempt_files,
        start=None if policy_path is None else Policy.load(policy_path, corpus.kind, corpus.triple),
    )
    shrinking.shrink(request, workers.pool_maker(toolchain))
    return RunRecord.read(request.root_dir).best


def train(
    data_path: Places,
    root_dir: Place,
    *,
    validation_data_path: Places = (),
    test_data_path: Places = (),
    time_budget: float = 600,
    seed: int = 0,
    clang_path: str | None = None,
    workers: Workers = _LOCAL,
    gin: Sequence[str] = (),
) -> Report | None:
    """Trains, and returns the report of `root_dir/best_policy` if anything scored it."""
    config.load(bindings=gin)
    data, held_out, test = (
        open_corpora(_listed(paths)) for paths in (data_path, validation_data_path, test_data_path)
    )
    toolchain, root = toolchain_for(data, clang_path), Path(root_dir).absolute()
    run = training.Run(root, toolchain, data, held_out, test, time_budget, seed, workers.cpu_plan())
    training.train(run, workers.pool_maker(toolchain))
    return RunRecord.read(root).best


def evaluate(
    data_path: Places,
    policy_path: Place,
    *,
    clang_path: str | None = None,
    workers: Workers = _LOCAL,
    gin: Sequence[str] = (),
) -> Report:
    """Scores a stored policy against plain clang."""
    config.load(bindings=gin)
    corpora = open_corpora(_listed(data_path))
    build = (corpora[0].kind, corpora[0].triple) if corpora else ()
    policy = Policy.load(policy_path, *build)
    toolchain = toolchain_for(corpora, clang_path)
    with workers.open(toolchain) as pool:
        return validation.evaluate(pool, toolchain, corpora, policy)


def _listed(paths: Places) -> Sequence[Place]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths
