"""A policy as C++: a model class, a pass plugin around it, and the script that builds them."""

import textwrap
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

import jinja2

from mlcompopt.deploy.build_files import write_flags
from mlcompopt.toolchains.llvm import costs, embeddings
from mlcompopt.toolchains.llvm.traits import stack_limits
from mlcompopt.toolchains.policy import Policy


def write_plugin(policy: Policy, folder: Path, name: str) -> None:
    """Writes `InlinerSizeModel.h`, `plugin.cpp` and `build.sh`, and the policy's flags."""
    templates = resources.files("mlcompopt.deploy") / "templates"
    engine = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    engine.filters.update(string=_string, numbers=_numbers)
    model = engine.from_string((templates / "InlinerSizeModel.h.jinja").read_text())
    tensors = embeddings.tensors_of(policy.features)
    header = model.render(
        policy=policy,
        forced=costs.FORCED,
        magnifier=costs.MAGNIFIER if policy.restrained else 0,
        limits=stack_limits(policy.use, policy.config.has_lto),
        tensors=[(name, name in embeddings.VECTORS) for name in tensors],
        dimension=embeddings.length_of(policy.vocabulary),
        sources=[_source(name, tensors) for name in policy.features],
    )
    (folder / "InlinerSizeModel.h").write_text(header)
    for file in ("plugin.cpp", "build.sh"):
        (folder / file).write_bytes((templates / file).read_bytes())
    (folder / "build.sh").chmod(0o755)
    if policy.config.build:  # A cache's key has the flags, but nothing of a plugin's content.
        write_flags(policy, folder, name, costs.for_llvm([costs.fingerprint(header.encode())]))


def _source(feature: str, tensors: list[str]) -> tuple[int, int]:
    """The number of the feature's tensor, and its index in that if it is an embedding, or -1."""
    tensor, _, index = feature.removesuffix("]").partition("[")
    return tensors.index(tensor), int(index or -1)


def _string(text: str) -> str:
    """A C++ literal. Octal escapes end after three digits, whatever follows them."""
    plain = frozenset(range(32, 127)) - frozenset(b'"\\?')
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data) + '"'


def _numbers(values: Iterable[float]) -> str:
    """Literals that read back as the very same doubles."""
    words = ", ".join(repr(float(value)) for value in values)
    indent = " " * 6
    return textwrap.fill(
        words, 100, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
