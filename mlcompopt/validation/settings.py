"""Validation's gin settings. `gin_configs/defaults.gin` gives and explains their values."""

from dataclasses import dataclass

import gin

from mlcompopt.base.errors import UserError


@gin.configurable("ValidationRunner")
@dataclass(frozen=True)
class ValidationSettings:
    cpu_share: float = 0.0
    max_paused: int | None = None
    patience: int | None = None
    min_gain: float = 0.0

    def __post_init__(self) -> None:
        for name in ("cpu_share", "min_gain"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < 1:
                raise UserError(
                    f"ValidationRunner.{name} is {value!r}. Set it to at least 0 and less than 1."
                )
        for name in ("max_paused", "patience"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise UserError(
                    f"ValidationRunner.{name} is {value!r}. Set it to a whole number from 1, or "
                    "None."
                )
