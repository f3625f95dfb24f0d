"""A compile or a link, as a compilation database lists it or a followed build has run it."""

import shlex

import msgspec


class Listed(msgspec.Struct, frozen=True):
    argv: tuple[str, ...]
    directory: str
    output: str
    """Its real path."""
    environment: dict[str, str] = {}
    compiles: bool = False

    def __str__(self) -> str:
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        words = ["env", *settings, *self.argv] if settings else self.argv
        return f"(cd {shlex.quote(self.directory)} && exec {shlex.join(words)})"
