"""Keeps the modules of earlier releases importable. Nothing is loaded until a name is used."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each module of a release: the modules that have its names now, and what `import *` took.
_MOVED = {
    "builtin": ("toolchains.builtin", ""),
    "compilation": (
        "measure.worker",
        "Compiled Compiler Decisions Episode Exploration InliningCompiler Job",
    ),
    "compilation.checking": ("measure.worker.checking", "Check"),
    "config": ("base.config", "configured load"),
    "errors": ("base.errors", "MachineError UserError"),
    "faults": ("toolchains.faults", "Fault RunTasks blame patiently read_each settle"),
    "lending": ("run.lending", "LoanEndedError Scheduler Task"),
    "llvm": (
        "toolchains.llvm.clang toolchains.llvm.wheel toolchains.elf",
        "ToolError Toolchain find_toolchain object_size wheel_dir",
    ),
    "policy": ("toolchains.policy", "Policy"),
    "reporting": (
        "run.reporting",
        "Progress Scalars print_next_step print_report print_summary write_report write_scores",
    ),
    "shrinking": ("api.shrinking", "Shrinking shrink"),
    "shrinking.settings": ("api.shrinking", "Search Shrinking"),
    "training": ("api.training", "Run train"),
    "training.settings": ("optimizers.gradient.settings", "Collection Learning WarmStart"),
    "tuning": ("toolchains.tuning", "Tuning"),
    "validation": (
        "measure.report measure.overlap run.evaluation run.history run.validation run.lending",
        "ModuleSizes Problem Report Scheduler Sizes Task ValidationRunner current_reports evaluate "
        "read_reports without_overlap",
    ),
}
_RENAMED = {"Toolchain": "Clang", "patiently": "retry"}


class _Importer:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, rest = name.partition(".")
        if package != __package__ or rest not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes, names = map(str.split, _MOVED[module.__name__.partition(".")[2]])

        def look_up(name: str) -> object:
            for home in () if name.startswith("__") else homes:
                found = importlib.import_module(f"{__package__}.{home}")
                if hasattr(found, _RENAMED.get(name, name)):
                    return getattr(found, _RENAMED.get(name, name))
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module).update(__getattr__=look_up, __all__=names)


def install() -> None:
    # First, since an upgraded checkout may keep an old package's folder for its __pycache__.
    sys.meta_path.insert(0, _Importer())
