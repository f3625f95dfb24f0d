"""Turns a policy into a form that a build takes, or that a compiler loads or embeds.

  cmake        one file to include(), which applies the policy to a target
  make         the same for GNU Make
  flags        response files for Meson, SCons and others, if the policy has no network
  patch        a diff that gives C functions their answers as attributes, for a reviewer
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
    formats = ["plugin", "saved_model", "tflite", "cmake", "make", "flags", "patch"]
    flags.DEFINE_enum("format", "plugin", formats, "What to write.")
    text = "For a patch: the program's corpus. Default: that of the policy's run."
    flags.DEFINE_string("data_path", None, text)
    flags.DEFINE_string("output_dir", None, "The folder to write. An earlier export is replaced.")
