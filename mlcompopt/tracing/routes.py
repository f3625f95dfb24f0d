"""Recognises the routes by which a build applies a policy, so that a baseline can do without."""

import os
from collections.abc import Callable

from mlcompopt.toolchains.llvm.wheel import with_wheel

APPLYING_SCRIPT = "mlcompopt-apply"
_STAMP = "-UMLCOMPOPT_POLICY_"
_PLUGIN_FLAGS = ("-fpass-plugin=", "-Wl,--load-pass-plugin=", "--load-pass-plugin=")


def without_policy(
    argv: list[str], directory: str, setting: Callable[[], str]
) -> tuple[list[str], str]:
    """The command as it would be without a policy, and the path of the policy that it has.

    `setting` gives the command's `MLCOMPOPT_POLICY`. The path is empty if it isn't known.
    """
    names = [os.path.basename(word) for word in argv[:2]]
    if names[0] == "mlcompopt-cc" and argv[1:]:
        named = setting()
        is_path = named not in ("", "none") and not named.startswith("builtin")
        return with_wheel(argv[1:]), os.path.join(directory, named) if is_path else ""
    if names == ["mlcompopt", "run"] and "--" in argv:
        end = argv.index("--")
        named = next((w for w in argv[:end] if w.startswith("--policy_path=")), "").partition("=")[
            2
        ]
        return argv[end + 1 :], _stored_in(os.path.join(directory, named))
    if APPLYING_SCRIPT in names and names[0] in (APPLYING_SCRIPT, "sh"):
        at = names.index(APPLYING_SCRIPT)
        own = [word for word in argv[at + 1 :] if not word.startswith(_STAMP)]
        return own, _stored_in(os.path.dirname(os.path.join(directory, argv[at])))
    exports = {word: _export_of(word, directory) for word in argv[1:] if word[:1] in "@-"}
    kept = [w for w in argv if not exports.get(w) and not w.startswith(_STAMP)]
    return kept, next((_stored_in(folder) for folder in exports.values() if folder), "")


def _stored_in(folder: str) -> str:
    return os.path.realpath(folder) if os.path.isfile(f"{folder}/policy.json") else ""


def _export_of(word: str, directory: str) -> str:
    """The folder of the export, if this word names one of its flag files or its plugin."""
    if word.startswith(_PLUGIN_FLAGS):
        folder = os.path.dirname(os.path.join(directory, word.partition("=")[2]))
        return folder if os.path.isfile(f"{folder}/InlinerSizeModel.h") else ""
    if not (word.startswith("@") and word.endswith(".flags")):
        return ""
    path = os.path.join(directory, word[1:])
    for folder in (os.path.dirname(path), path.rpartition("/files/")[0]):
        if all(os.path.isfile(f"{folder}/{name}.flags") for name in ("compile", "link")):
            return folder
    return ""
