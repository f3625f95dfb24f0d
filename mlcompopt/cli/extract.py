"""Makes a corpus from a build's compile_commands.json. The build itself is left as it is.

With --program or --link_command, the corpus is that program: it holds the link too, and every
figure is then the size of the real binary.
"""

from absl import flags

from mlcompopt.cli import options

REQUIRED = ("compile_commands", "output_dir")


def define_flags() -> None:
    define_build_flags()
    flags.DEFINE_string(
        "output_dir", None, "Where the corpus goes: a new or empty folder, or an earlier one."
    )
    options.define_clang_path()
    options.define_num_workers()


def define_build_flags() -> None:
    flags.DEFINE_string("compile_commands", None, "The compile_commands.json, or its folder.")
    flags.DEFINE_string(
        "program", None, "An executable, shared library or image of a CMake or Meson build."
    )
    flags.DEFINE_string("link_command", None, "The command that links the program, in any build.")
    flags.DEFINE_string(
        "link_directory", None, "Where --link_command runs. Default: the database's folder."
    )
    flags.DEFINE_string(
        "opt_level", None, "Oz or Os, in place of the build's level. Default: the build's."
    )
    flags.DEFINE_multi_string("delete_flags", [], "A flag to take from each compile. Repeatable.")
    flags.DEFINE_multi_string("add_flags", [], "A flag to add to each compile. Repeatable.")
