"""What the rewriter may do, and to which functions."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass

PASSES = (
    *("functions", "tails", "sequences", "exits", "fallthrough"),
    *("tables", "branches", "literals", "strings", "sections"),
)
_VERSION = 1


@dataclass(frozen=True)
class Settings:
    """A function's name also covers its clones, such as `name.constprop.0`."""

    passes: tuple[str, ...] = PASSES
    kept: tuple[str, ...] = ()
    """Functions that stay as they are. Nothing is merged into them or shared with them."""
    kept_starts: tuple[tuple[str, int], ...] = ()
    """Functions of which only so many instructions stay, as in start-up code with `main`."""
    hot: tuple[str, ...] = ()
    """Functions that must not execute more instructions than they did."""
    discarded: tuple[str, ...] = ()
    """Functions that the link drops. They stay as they are, and count as no use of a sequence."""
    shared: tuple[tuple[str, ...], ...] = ()
    """Sequences that pay across files, as `shared_sequences` gives them."""
    reserved: tuple[str, ...] = ()
    """Registers that the program keeps for itself, as with a global register variable."""
    least_benefit: int = 1
    """The bytes that a new function must save."""
    loop_cost: int = 0
    """The bytes that a jump must save before it is added to a loop that calls nothing."""
    address_bytes: int = 4
    """What an address in a literal pool costs. It is 12 if the image holds its relocation."""
    window: int = 5
    """How many instructions one may pass on its way to join a sequence."""
    longest_string: int = 64
    """The most bytes of a string that moves into a literal pool."""
    rounds: int = 2
    """How often to look for sequences. Later rounds find those that call earlier ones."""

    def __post_init__(self) -> None:
        unknown = [name for name in self.passes if name not in PASSES]
        if unknown:
            raise ValueError(f"There is no pass {unknown[0]}. Choose from {', '.join(PASSES)}.")
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, int) and (not isinstance(value, int) or value < 0):
                raise ValueError(f"{field.name} must be a whole number, and not {value!r}.")
        for name in ("kept", "hot", "discarded", "reserved"):
            if not _are_strings(getattr(self, name)):
                raise ValueError(f"{name} must be a list of names.")
        if any([*map(type, each)] != [str, int] for each in self.kept_starts):
            raise ValueError("kept_starts must be a list of names, each with a count.")
        if not all(map(_are_strings, self.shared)):
            raise ValueError("shared must be a list of lists of instructions.")

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **dataclasses.asdict(self)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Settings:
        """Reads what `to_json` wrote. A missing field has its default."""
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.pop("version", _VERSION) != _VERSION:
            raise ValueError(f"The settings must be a JSON object of version {_VERSION}.")
        defaults = dataclasses.asdict(cls())
        for name, value in fields.items():
            if name not in defaults:
                raise ValueError(f"There is no setting {name}.")
            if isinstance(defaults[name], tuple):
                if not isinstance(value, list):
                    raise ValueError(f"{name} must be a list.")
                fields[name] = tuple(tuple(v) if isinstance(v, list) else v for v in value)
        return cls(**fields)


def _are_strings(values: object) -> bool:
    return isinstance(values, (tuple, list)) and all(isinstance(each, str) for each in values)


def base_name(symbol: str) -> str:
    """The name of a function without the suffixes that GCC gives to its clones."""
    return symbol.partition(".")[0]
