"""Turns a policy into a form that a build takes, or that a compiler loads or embeds.

  cmake        one file to include(), which applies the policy to a target
  flags        response files for Make and others, if the policy has no network
  plugin       C++ for -fpass-plugin on a stock clang, with the script that builds it
  saved_model  for an LLVM built with LLVM_INLINER_MODEL_PATH (release mode)
  tflite       for an LLVM built with TFLite (development mode)

The launcher, mlcompopt-cc, needs no export.
"""

from absl import flags

REQUIRED = ("policy_path", "output_dir")


def define_flags() -> None:
    flags.DEFINE_string(
        "policy_path",
        None,
        "A run's best_policy folder, `builtin`, or one such as `builtin:full:bare-metal`.",
    )
    flags.DEFINE_enum(
        "format", "plugin", ["plugin", "saved_model", "tflite", "cmake", "flags"], "What to write."
    )
    flags.DEFINE_string("output_dir", None, "The folder to write. An earlier export is replaced.")
