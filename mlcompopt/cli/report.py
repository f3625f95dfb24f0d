"""Writes a run's report.html and prints its summary. The run may still be training."""

from absl import flags

from mlcompopt.cli import options


def define_flags() -> None:
    flags.DEFINE_string("root_dir", None, "The folder of a training run.")


def run() -> None:
    root_dir = options.as_path(options.required("root_dir"))

    from mlcompopt.run.reporting import print_summary, write_report

    path = write_report(root_dir)
    print_summary(root_dir)
    print(f"\nReport: {path}")
