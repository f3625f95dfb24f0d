"""Writing a policy in one of the forms that a build can take, or a compiler embed."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_atomically
from mlcompopt.deploy.build_files import CXX, FILE_FLAGS, write_cmake, write_flags, write_make
from mlcompopt.deploy.scripts import OUTLINER
from mlcompopt.toolchains.configuration import ANY_FUNCTION
from mlcompopt.toolchains.extra_flags import MEMBER_PREFIX
from mlcompopt.toolchains.llvm.embeddings import tensors_of
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import FILE_NAME

__all__ = ["FORMATS", "export"]

FORMATS = ("plugin", "saved_model", "tflite", "cmake", "make", "flags")
_INCLUDED = ("cmake", "make")


def export(policy: Policy, form: str, folder: Path) -> None:
    """Writes `policy` to `folder`, replacing an earlier export's files and touching no others."""
    if form not in FORMATS:
        raise UserError(f"There is no format {form!r}. Choose one of {', '.join(FORMATS)}, patch.")
    # These names become C++ and tensor names, and TensorFlow would silently respell an odd one.
    tensors = tensors_of(policy.features)
    if odd := [name for name in tensors if not re.fullmatch(r"[a-z][a-z0-9_]*", name)]:
        raise UserError(
            f"The policy reads {odd[0]!r}, which is no name of an LLVM feature. "
            "Copy the policy again from the training run."
        )
    if reason := _obstacle(policy, form):
        raise UserError(reason)
    stored = folder / FILE_NAME
    is_foreign = stored.exists() and not (folder / "compile.flags").exists()
    if (
        form in ("flags", "plugin")
        and is_foreign
        and Policy.load(stored).to_bytes() != policy.to_bytes()
    ):
        raise UserError(f"{folder} holds another policy. Give another --output_dir.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as scratch:
        # Made elsewhere first: a failure leaves nothing, and TensorFlow never sees an odd path.
        _write(policy, form, Path(scratch), folder.absolute().name)
        for stale in _leftovers(form, folder, Path(scratch)):
            stale.unlink(missing_ok=True)
        for path in sorted(Path(scratch).rglob("*")):
            target = folder / path.relative_to(scratch)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                write_atomically(target, path.read_bytes())
                shutil.copymode(path, target)


def _obstacle(policy: Policy, form: str) -> str | None:
    """Why this form wouldn't build what was measured."""
    config = policy.config
    if policy.layers and form == "flags":
        return (
            "The policy has a network, which flags can't hold. Use --format=cmake or plugin, or "
            "make one without: mlcompopt shrink --nonetwork."
        )
    has_own = {*config.eviction, *config.priority} - {ANY_FUNCTION}
    if config.allocates and form not in _INCLUDED and (has_own or form in ("flags", "plugin")):
        return (
            f"The policy advises the register allocator, which --format={form} can't hold. Use "
            "--format=cmake or `mlcompopt run`, or make one without: mlcompopt shrink --nonetwork."
        )
    if config.extra.without and form in ("flags", "plugin"):
        return (
            f"The policy leaves out {config.extra.without[0]}, and a file can only add flags. Take "
            "that out of your build and shrink it again, or use --format=cmake or `mlcompopt run`."
        )
    if not policy.is_hosted and form not in (*_INCLUDED, "flags"):
        return "The policy has no network to export. Use --format=make, cmake or flags."
    return None


def _write(policy: Policy, form: str, scratch: Path, name: str) -> None:
    if form == "plugin":
        from mlcompopt.deploy.plugin import write_plugin

        write_plugin(policy, scratch, name)
    elif form == "cmake":
        write_cmake(policy, scratch)
    elif form == "make":
        write_make(policy, scratch)
    elif form == "flags":
        write_flags(policy, scratch, name)
    else:
        from mlcompopt.deploy.tensorflow_models import write_saved_model, write_tflite

        (write_saved_model if form == "saved_model" else write_tflite)(policy, scratch)


def _leftovers(form: str, folder: Path, scratch: Path) -> Iterator[Path]:
    """What an earlier export left that would pass for part of this one."""
    if form in ("flags", "plugin"):
        outliner = f"{OUTLINER}/**/*.py", f"{OUTLINER}.json"
        for pattern in (CXX, f"{FILE_FLAGS}/**/*.flags", f"{MEMBER_PREFIX}*.i", *outliner):
            yield from folder.glob(pattern)
    if form == "plugin":
        old, new = (each / "InlinerSizeModel.h" for each in (folder, scratch))
        if old.is_file() and old.read_bytes() != new.read_bytes():
            yield folder / "plugin.so"
