"""Training's gin settings. `gin_configs/defaults.gin` gives and explains their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import gin

from mlcompopt.base.errors import UserError
from mlcompopt.optimizers.gradient import rules


@gin.configurable
@dataclass(frozen=True)
class WarmStart:
    thresholds: Sequence[int]
    modules: int
    max_bytes: int
    last_call_bonus: float
    builtin: bool = True

    def __post_init__(self) -> None:
        _check_list(self, "thresholds", int)
        _check_numbers(self, int, 1, math.inf, "modules", "max_bytes")
        _check_numbers(self, float, 0, 1e6, "last_call_bonus")
        if not isinstance(self.builtin, bool):
            raise _refusal(self, "builtin", "True or False")


@gin.configurable
@dataclass(frozen=True)
class Collection:
    rounds: int | None
    modules_per_round: int
    samples_per_module: int
    bytes_per_module: int
    explored_share: float
    flip_floor: float
    temperature: float

    def __post_init__(self) -> None:
        if self.rounds is not None:
            _check_numbers(self, int, 0, math.inf, "rounds")
        _check_numbers(self, int, 1, math.inf, "modules_per_round", "samples_per_module")
        _check_numbers(self, int, 1, math.inf, "bytes_per_module")
        _check_numbers(self, float, 0, 1, "explored_share")
        _check_numbers(self, float, 0, 0.5, "flip_floor")
        _check_numbers(self, float, 0, 100, "temperature")


@gin.configurable
@dataclass(frozen=True)
class Learning:
    hidden_layers: Sequence[int]
    ignored_features: Sequence[str]
    skip_c: bool | None
    window: int
    sharing: float
    max_advantage: float
    clip: float
    learning_rate: float
    halving_rounds: float
    weight_decay: float
    dropout: float
    max_cost: float
    c_margin: float
    module_jitter: float
    batch_size: int
    epochs: float
    max_steps: int
    averaging: float = 0.2
    vocabulary: str | None = None
    restrained: bool = True

    def __post_init__(self) -> None:
        _check_list(self, "hidden_layers", int)
        if not self.hidden_layers or not all(0 < width <= 4096 for width in self.hidden_layers):
            raise _refusal(self, "hidden_layers", "a list of widths from 1 to 4096")
        _check_list(self, "ignored_features", str)
        if set(self.ignored_features) & set(rules.FEATURES):
            raise _refusal(self, "ignored_features", f"names other than {rules.FEATURES}")
        if not isinstance(self.vocabulary, str | None):
            raise _refusal(self, "vocabulary", "the path of a file in quotes, or None")
        if not isinstance(self.restrained, bool):
            raise _refusal(self, "restrained", "True or False")
        if not isinstance(self.skip_c, bool | None):
            raise _refusal(self, "skip_c", "True, False or None")
        _check_numbers(self, int, 1, math.inf, "window", "batch_size", "max_steps")
        _check_numbers(self, float, 0, 1, "learning_rate", "averaging")
        _check_numbers(self, float, 0, 10, "weight_decay", "sharing", "c_margin", "module_jitter")
        _check_numbers(self, float, 0, 0.9, "dropout")
        _check_numbers(self, float, 0.001, 1e9, "max_advantage", "clip", "halving_rounds", "epochs")
        _check_numbers(self, float, 1, 1e18, "max_cost")


def _check_numbers(settings: object, kind: type, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if type(value) not in (int, kind) or not low <= value <= high:
            span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise _refusal(settings, name, f"a {'whole ' * (kind is int)}number {span}")


def _check_list(settings: object, name: str, kind: type) -> None:
    value = getattr(settings, name)
    if not isinstance(value, list | tuple) or any(type(item) is not kind for item in value):
        raise _refusal(settings, name, f"a list of {'whole numbers' if kind is int else 'names'}")


def _refusal(settings: object, name: str, wanted: str) -> UserError:
    binding = f"{type(settings).__name__}.{name}"
    return UserError(f"{binding} is {getattr(settings, name)!r}. Bind it to {wanted}.")
