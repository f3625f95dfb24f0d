"""The Gymnasium environment's time, beside the same compiles under a network of ours.

Both give the builtin network's answers, so they make the same objects. The environment replays
them, since a learner's own time is not the environment's. They alternate module by module. A first
visit also compiles the module without a policy, on a second worker. Run it on a quiet machine.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium

from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.demo import demo_corpora
from mlcompopt.measure.jobs import Jobs
from mlcompopt.measure.worker import Builder, BuildWorker
from mlcompopt.pool import LocalWorkerPool, SharedFile
from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm.clang import find_toolchain
from mlcompopt.toolchains.policy import Policy


def episode(env: gymnasium.Env, module: str, actions: list[bool]) -> int:
    """The size of its object."""
    env.reset(options={"module": module})
    for action in actions:
        *_, info = env.step(int(action))
    return info["size"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_path", type=Path, help="default: the demo's held-out corpus")
    parser.add_argument("--clang_path", default="wheel")
    parser.add_argument("--turns", type=int, default=5)
    flags = parser.parse_args()
    toolchain, config = find_toolchain(flags.clang_path), Configuration(Kind.NO_LTO)
    corpus = open_corpus(flags.data_path or demo_corpora(toolchain)[1])
    jobs = {m.name: Jobs(corpus, toolchain).compile(m, config) for m in corpus.modules}
    ratios: dict[str, list[float]] = {"first visit": [], "later visits": []}

    with tempfile.TemporaryDirectory() as folder, LocalWorkerPool[Builder](BuildWorker, 1) as pool:
        dataclasses.replace(Policy.load("builtin"), cautious=False).save(Path(folder))
        network = SharedFile(Path(folder, "policy.json"))
        made = {name: pool.submit(Builder.replay, j, network).result() for name, j in jobs.items()}
        answers = {name: asked.actions.tolist() for name, (_, asked) in made.items() if asked}
        for turn in range(flags.turns):
            options = {"data_path": corpus.path, "clang_path": flags.clang_path}
            with gymnasium.make("mlcompopt.env:Inlining-v0", **options) as env:
                env.reset()  # Its workers start, as the pool's have.
                for own in ratios.values():
                    seconds = {True: 0.0, False: 0.0}
                    for number, name in enumerate(answers, turn):
                        for is_env in (True, False) if number % 2 else (False, True):
                            started = time.perf_counter()
                            if is_env:
                                size = episode(env, name, answers[name])
                            else:
                                pool.submit(Builder.replay, jobs[name], network).result()
                            seconds[is_env] += time.perf_counter() - started
                        assert size == object_size(*made[name][0].outputs.values())
                    own.append(seconds[True] / seconds[False])

    print(f"{len(answers)} modules, {sum(map(len, answers.values())):,} steps.\n")
    print("| episodes | time against our own network (range) |\n| --- | --- |")
    for visit, own in ratios.items():
        print(f"| {visit} | {statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f}) |")


if __name__ == "__main__":
    main()
