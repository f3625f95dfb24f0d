"""Rewrites an assembly file in place: `python3 -I -S FOLDER SETTINGS.json FILE.s`."""

from __future__ import annotations

import gc
import importlib.util
import os
import sys
from types import ModuleType


def _load_package() -> ModuleType:
    """Imports the folder that holds this file, whatever it is named."""
    folder = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.util.spec_from_file_location("_outlining", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def main(arguments: list[str]) -> str | None:
    """Returns a message if it fails."""
    if len(arguments) != 2:
        return "usage: python3 -I -S FOLDER SETTINGS.json FILE.s"
    settings_path, path = arguments
    gc.disable()  # Nearly all objects last to the end, so looking for cycles only takes time.
    package = _load_package()
    try:
        with open(settings_path, encoding="utf-8") as settings_file:
            settings = package.Settings.from_json(settings_file.read())
    except (OSError, ValueError) as error:
        return f"outlining: {settings_path}: {error}"
    try:
        with open(path, "rb") as source:
            text = source.read().decode(errors="surrogateescape")
        rewritten = package.outline(text, settings)
        if rewritten != text:
            with open(path, "wb") as result:
                result.write(rewritten.encode(errors="surrogateescape"))
    except OSError as error:
        return f"outlining: {error}"
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
