"""Turns flags into gin settings and workers."""

from mlcompopt.api import Workers
from mlcompopt.base import config
from mlcompopt.cli.options import FLAGS, as_path


def load_gin() -> None:
    """Reads the defaults, then --gin_files, then --gin_bindings."""
    config.load([as_path(name) for name in FLAGS.gin_files], FLAGS.gin_bindings)
    config.finalize()


def workers() -> Workers:
    return Workers(FLAGS.num_workers, FLAGS.compilation_timeout, FLAGS.ray_address)
