"""What to do with an export, as the command says it."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from mlcompopt.deploy.build_files import cmake_lines, flag_lines, make_line
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.llvm import embeddings
from mlcompopt.toolchains.policy import Policy
from mlcompopt.tracing.routes import APPLYING_SCRIPT

_ALLOCATORS = {
    "eviction": (
        "For eviction, configure LLVM with:\n  -DLLVM_RAEVICT_MODEL_PATH={}",
        "For eviction:\n  -mllvm -regalloc-enable-advisor=development -mllvm -regalloc-model={}",
    ),
    "priority": (
        "The model for priority is {}. LLVM's CMake has no setting that embeds one.",
        "For priority:\n  -mllvm -regalloc-enable-priority-advisor=development "
        "-mllvm -regalloc-priority-model={}",
    ),
}


def instructions(policy: Policy, source: Path, form: str, folder: Path) -> Iterator[str]:
    path = shlex.quote(str(folder))
    advice = {
        "cmake": f"Add to CMakeLists.txt, after the target:\n{cmake_lines(folder)}",
        "make": f"Add to the makefile:\n{make_line(folder)}",
        "flags": f"Add to the build:\n{flag_lines(policy.config, folder)}",
        "plugin": "Build it for the clang that your project uses:\n"
        f"  {shlex.quote(str(folder / 'build.sh'))} CLANG",
        "saved_model": f"Configure LLVM with:\n  -DLLVM_INLINER_MODEL_PATH={path}",
        "tflite": "Give a clang that was built with TFLite:\n"
        f"  -mllvm -enable-ml-inliner=development -mllvm -ml-inliner-model-under-training={path}",
    }
    trained = f", made with {policy.compiler}" if policy.compiler else ""
    config = policy.config
    if builtin.is_named(source):
        what = "options of the builtin policy" if form == "flags" else "builtin policy"
        kind, target = builtin.chosen(source, Kind.NO_LTO, "")
        if kind.has_lto and policy.layers:
            what += ", and a network that the launcher leaves out,"
        yield f"Exported the {what} for a build with {kind.label}, and the target `{target}`."
        if source.name.count(":") < 2:
            targets = ",".join([*builtin.TARGETS, builtin.GCC])
            names = f"builtin:{{{','.join(builtin.KIND_NAMES)}}}:{{{targets}}}"
            yield f"For the one that fits your build best, name it: {names}"
    else:
        yield f"Exported the policy of round {policy.step}{trained}."
    if policy.layers or form not in ("saved_model", "tflite"):
        yield advice[form]
    if config.symbols and not any(unit.digest for unit in config.units.values()):
        yield (
            "The policy doesn't say what it was verified on, so its choices for single functions "
            "are left out. `mlcompopt run` applies them, and `shrink` makes a policy that says."
        )
    elif config.symbols and not config.gcc and form in ("flags", "plugin"):
        script = shlex.quote(str(folder / APPLYING_SCRIPT))
        yield (
            "Clang's flag files have no choices for single functions, since they can't tell a "
            f"source that has changed. For those too, put {script} in front of the compiler "
            "instead."
        )
    for name in _ALLOCATORS if form in ("saved_model", "tflite") else ():
        if getattr(config, name):
            model = shlex.quote(str(folder / name))
            yield _ALLOCATORS[name][form == "tflite"].format(model)
    if form == "plugin" and config.has_lto:
        plugin = shlex.quote(f"-Wl,--load-pass-plugin={folder / 'plugin.so'}")
        yield f"The policy decides in the link, so that is where it goes:\n  {plugin}"
    if form == "plugin" and config.build:
        yield advice["flags"]
    elif form in ("saved_model", "tflite"):
        if policy.vocabulary:
            flags = embeddings.flags_for(str(folder.absolute() / embeddings.FILE_NAME))
            yield f"The model reads embeddings, so give each compile:\n  {shlex.join(flags)}"
        if policy.restrained:
            yield (
                "A model can't tell public or recursive functions, so it may save less than the "
                "policy. To score it, give its folder to `evaluate` as --policy_path."
            )
        if policy.skips_c:
            yield "The policy is not for C, and LLVM can't tell: turn it on for C++ files only."
        if (
            config._replace(eviction={}, priority={}) != Configuration(config.build)
            or config.has_lto
        ):
            yield "This holds the advisors alone. The launcher applies the rest too."
