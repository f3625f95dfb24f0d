"""Turns a policy into a form that a compiler loads or embeds, with no Python at build time.

  plugin       C++ for -fpass-plugin on a stock clang, with the script that builds it
  saved_model  for an LLVM built with LLVM_INLINER_MODEL_PATH (release mode)
  tflite       for an LLVM built with TFLite (development mode)

The launcher, mlcompopt-cc, needs no export.
"""

import logging
import os
import shlex

from absl import flags

from mlcompopt.cli import options


def define_flags() -> None:
    flags.DEFINE_string("policy_path", None, "The best_policy folder of a training run.")
    flags.DEFINE_enum("format", "plugin", ["plugin", "saved_model", "tflite"], "What to write.")
    flags.DEFINE_string("output_dir", None, "The folder to write. An earlier export is replaced.")


def run() -> None:
    source = options.as_path(options.required("policy_path"))
    folder = options.as_path(options.required("output_dir")).absolute()
    form = options.FLAGS.format
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("absl").setLevel(logging.ERROR)  # TensorFlow narrates its saves there.

    from mlcompopt.deploy.exporting import export
    from mlcompopt.policy import Policy

    policy = Policy.load(source)
    export(policy, form, folder)
    path = shlex.quote(str(folder))
    advice = {
        "plugin": "Build it for the clang that your project uses:\n"
        f"  {shlex.quote(str(folder / 'build.sh'))} CLANG",
        "saved_model": f"Configure LLVM with:\n  -DLLVM_INLINER_MODEL_PATH={path}",
        "tflite": "Give a clang that was built with TFLite:\n"
        f"  -mllvm -enable-ml-inliner=development -mllvm -ml-inliner-model-under-training={path}",
    }
    trained = f", trained with {policy.compiler}" if policy.compiler else ""
    print(f"Exported the policy of step {policy.step}{trained}.\n{advice[form]}")
    if policy.skips_c and form != "plugin":
        print("The policy is not for C, and LLVM can't tell: turn it on for C++ files only.")
