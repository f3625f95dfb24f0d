"""Turns a policy into a form that a build takes, or that a compiler loads or embeds.

  cmake        one file to include(), which applies the policy to a target
  flags        response files for Make and others, if the policy has no network
  plugin       C++ for -fpass-plugin on a stock clang, with the script that builds it
  saved_model  for an LLVM built with LLVM_INLINER_MODEL_PATH (release mode)
  tflite       for an LLVM built with TFLite (development mode)

The launcher, mlcompopt-cc, needs no export.
"""

import dataclasses
import logging
import os
import shlex

from absl import flags

from mlcompopt.cli import options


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


def run() -> None:
    source = options.as_path(options.required("policy_path"))
    folder = options.as_path(options.required("output_dir")).absolute()
    form = options.FLAGS.format
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("absl").setLevel(logging.ERROR)  # TensorFlow narrates its saves there.

    from mlcompopt.deploy.build_files import cmake_lines, flag_lines, has_flags
    from mlcompopt.deploy.exporting import export
    from mlcompopt.toolchains import builtin
    from mlcompopt.toolchains.policy import Policy
    from mlcompopt.toolchains.tuning import Kind

    policy, shipped = Policy.load(source), builtin.is_named(source)
    if shipped and form == "flags":
        policy = dataclasses.replace(policy, tuning=builtin.for_heuristic(policy.tuning))
        policy = policy.without_network()
    export(policy, form, folder)
    path = shlex.quote(str(folder))
    advice = {
        "cmake": f"Add to CMakeLists.txt, after the target:\n{cmake_lines(folder)}",
        "flags": f"Add to the build:\n{flag_lines(policy.tuning, folder)}",
        "plugin": "Build it for the clang that your project uses:\n"
        f"  {shlex.quote(str(folder / 'build.sh'))} CLANG",
        "saved_model": f"Configure LLVM with:\n  -DLLVM_INLINER_MODEL_PATH={path}",
        "tflite": "Give a clang that was built with TFLite:\n"
        f"  -mllvm -enable-ml-inliner=development -mllvm -ml-inliner-model-under-training={path}",
    }
    trained = f", made with {policy.compiler}" if policy.compiler else ""
    tuning = policy.tuning
    if shipped:
        what = "options of the builtin policy" if form == "flags" else "builtin policy"
        kind, target = builtin.chosen(source, Kind.NO_LTO, "")
        print(f"Exported the {what} for a build with {kind.label}, and the target `{target}`.")
        if source.name.count(":") < 2:
            names = f"builtin:{{{','.join(builtin.KIND_NAMES)}}}:{{{','.join(builtin.TARGETS)}}}"
            print(f"For the one that fits your build best, name it: {names}")
    else:
        print(f"Exported the policy of round {policy.step}{trained}.")
    print(advice[form])
    if form == "plugin" and tuning.has_lto:
        plugin = shlex.quote(f"-Wl,--load-pass-plugin={folder / 'plugin.so'}")
        print(f"The policy decides in the link, so that is where it goes:\n  {plugin}")
    if form == "plugin" and has_flags(tuning):
        print(advice["flags"])
    elif form in ("saved_model", "tflite"):
        if policy.skips_c:
            print("The policy is not for C, and LLVM can't tell: turn it on for C++ files only.")
        if has_flags(tuning) or tuning.has_lto:
            print("This holds the network alone. The launcher and the plugin apply the rest too.")
