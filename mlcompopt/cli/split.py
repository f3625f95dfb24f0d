"""Divides a corpus into disjoint train/, validation/ and test/ corpora.

Each gets a like mix of small and large modules, and identical modules stay together.
"""

from absl import flags

from mlcompopt.cli import options


def define_flags() -> None:
    flags.DEFINE_string("data_path", None, "The corpus to divide.")
    flags.DEFINE_string(
        "output_dir", None, "Where the parts go: a new or empty folder, or an earlier split."
    )
    flags.DEFINE_float("validation_fraction", 0.15, "The share of modules for validation, or 0.")
    flags.DEFINE_float("test_fraction", 0.15, "The share of modules for the final test, or 0.")
    flags.DEFINE_integer("seed", 0, "The same seed and corpus give the same parts.")


def run() -> None:
    from mlcompopt.corpus import open_corpus
    from mlcompopt.corpus.split import split
    from mlcompopt.run.reporting.progress import Progress

    corpus = open_corpus(options.as_path(options.required("data_path")))
    output_dir = options.as_path(options.required("output_dir"))
    with Progress.counter("Reading") as progress:
        parts = split(
            corpus,
            output_dir,
            validation=options.FLAGS.validation_fraction,
            test=options.FLAGS.test_fraction,
            seed=options.FLAGS.seed,
            progress=progress,
        )
    print(f"{'modules':>9} {'bitcode bytes':>15}  corpus")
    for name, modules in parts.items():
        size = sum(module.byte_size() for module in modules)
        print(f"{len(modules):9,} {size:15,}  {output_dir / name}")
