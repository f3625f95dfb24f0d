"""Runs any build with a policy applied, and with no edit to it: mlcompopt run FLAGS -- COMMAND...

It makes again whatever was built otherwise, and verifies the program if the sources have changed.
The exit status is the build's.
"""

from absl import flags

REQUIRED = ("policy_path",)
TAKES_COMMAND = True


def define_flags() -> None:
    flags.DEFINE_string("policy_path", None, "A run's best_policy folder, or `builtin`.")
