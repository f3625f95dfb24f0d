"""Loads TensorFlow quietly, on one thread, and for the CPU only."""

import contextlib
import os
from typing import Any


def load_tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    import tensorflow as tf

    # More threads gain nothing on so small a network, and would make sums depend on their number.
    # A program that has already run an operation keeps its own settings.
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.set_visible_devices([], "GPU")
    return tf
