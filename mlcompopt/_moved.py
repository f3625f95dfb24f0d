"""Keeps the modules of earlier releases importable. Nothing is loaded until a name is used."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each module of a release: where its names are now.
_HOMES = {
    "builtin": "toolchains.builtin",
    "compilation": "measure.worker",
    "compilation.checking": "measure.worker.checking",
    "config": "base.config",
    "errors": "base.errors",
    "faults": "toolchains.faults",
    "lending": "run.lending",
    "llvm": "toolchains.llvm.clang toolchains.llvm.wheel toolchains.elf",
    "policy": "toolchains.policy",
    "reporting": "run.reporting",
    "shrinking": "api.shrinking",
    "shrinking.settings": "api.shrinking",
    "training": "api.training",
    "training.settings": "optimizers.gradient.settings",
    "tuning": "toolchains.tuning",
    "validation": "measure.report measure.overlap run.evaluation run.history run.validation "
    "run.lending",
}
_RENAMED = {"Toolchain": "Clang", "retry": "retry"}


class _Importer:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, rest = name.partition(".")
        if package != __package__ or rest not in _HOMES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def look_up(name: str) -> object:
            for home in _HOMES[module.__name__.partition(".")[2]].split() * (name[:2] != "__"):
                found = importlib.import_module(f"{__package__}.{home}")
                if hasattr(found, _RENAMED.get(name, name)):
                    return getattr(found, _RENAMED.get(name, name))
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = look_up


def install() -> None:
    # First, since an upgraded checkout may keep an old package's folder for its __pycache__.
    sys.meta_path.insert(0, _Importer())
