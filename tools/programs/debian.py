"""Fetches Debian's source packages. It needs apt and dpkg-dev, and no root."""

import shutil
import subprocess
from pathlib import Path

from mlcompopt.base.errors import UserError


def source_of(name: str, cache_dir: Path) -> Path:
    """Fetches and unpacks a source package, with Debian's patches applied."""
    work = cache_dir.absolute() / ".work" / name
    source = work / "source"
    if not source.exists():
        work.mkdir(parents=True, exist_ok=True)
        download = work / "download"
        shutil.rmtree(download, ignore_errors=True)
        download.mkdir()
        apt = _private_apt(work.parent / "apt")
        _run([*apt, "source", "--only-source", "--download-only", name], download)
        (control,) = download.glob("*.dsc")
        _run(["dpkg-source", "--extract", control.name, "source"], download)
        (download / "source").rename(source)
    return source


def _private_apt(state: Path) -> list[str]:
    """An apt-get that sees the source packages of this machine's own Debian archives."""
    settings = {
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "none",
        "Dir::State::Lists": state / "lists",
        "Dir::Cache": state / "cache",
    }
    # Hooks in the machine's settings would refresh system-wide caches after our update.
    no_hooks = state / "apt.conf"
    apt = ["apt-get", "-c", str(no_hooks), *(f"-o{key}={path}" for key, path in settings.items())]
    if not (state / "updated").exists():
        for folder in ("none", "lists/partial", "cache"):
            (state / folder).mkdir(parents=True, exist_ok=True)
        no_hooks.write_text("#clear APT::Update;\n")
        line = "deb-src $(REPO_URI) $(RELEASE) main"
        listing = _run(["apt-get", "indextargets", "--format", line, "Label: Debian"], state)
        if not listing.strip():
            raise UserError("apt knows no Debian archive. Use Debian, and run apt-get update.")
        (state / "sources.list").write_text("\n".join(sorted(set(listing.splitlines()))) + "\n")
        _run([*apt, "update", "--error-on=any"], state)
        (state / "updated").touch()
    return apt


def _run(argv: list[str], folder: Path) -> str:
    if shutil.which(argv[0]) is None:
        raise UserError(f"{argv[0]} is missing. On Debian: apt install dpkg-dev")
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UserError(f"{' '.join(argv)} failed:\n{done.stderr[-2000:]}")
    return done.stdout
