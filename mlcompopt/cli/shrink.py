"""Searches for the smallest binary of one program that passes its test.

Give it any build with GCC or clang (--build_command, --clean_command and --program), a
compile_commands.json (with --program or --link_command), or a program's corpus (--data_path).
ROOT_DIR/best_policy is the result. Running the same command again goes on from it.
"""

from absl import flags

from mlcompopt.cli import extract, options

REQUIRED = ("root_dir",)


def define_flags() -> None:
    flags.DEFINE_string("data_path", None, "A program's corpus, in place of a build.")
    extract.define_build_flags()
    flags.DEFINE_string(
        "check_command", None, "A test that each best must pass; {program} stands for its binary."
    )
    flags.DEFINE_list(
        "rungs",
        [],
        "Rungs of the ladder to start from, such as lto,unwind-tables. A run lists them.",
    )
    flags.DEFINE_string(
        "library_source", None, "Newlib's unpacked source, from which the rung `library` builds."
    )
    flags.DEFINE_multi_string(
        "exempt_functions", [], "A pattern for functions whose code must stay as it is. Repeatable."
    )
    flags.DEFINE_multi_string("exempt_files", [], "The same for source files. Repeatable.")
    flags.DEFINE_bool(
        "experimental", False, "Also try options that LLVM leaves off. Needs --check_command."
    )
    flags.DEFINE_bool(
        "network", True, "With --nonetwork the result has no advisor, so builds need no Python."
    )
    flags.DEFINE_string("policy_path", None, "A policy to start from.")
    seed = (
        "Seeds the search. A run repeats only if Search.rounds ends it, with as many workers; "
        "one that --time_budget ends depends on timing."
    )
    options.define_run_flags(time_budget=600, seed=seed)
    options.define_limit_flags()
    options.define_clang_path()
