"""The manual's links lead somewhere, and the tutorial's commands work as they are written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import require
from tests.watching import kit

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

# A few rounds stand in for the minutes that the tutorial gives each search.
WITH_SHORT_SEARCHES = f"""
mlcompopt() {{
    [ "$1" != shrink ] || set -- "$@" --gin_bindings=Search.rounds=2 --num_workers=1
    {shlex.quote(sys.executable)} -m mlcompopt "$@"
}}
"""


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_tutorial_takes_a_policy_through_its_life(tmp_path):
    require("qemu-system-arm")
    folder = kit.firmware(tmp_path / "source", "-flto")
    main = folder / "main.c"
    main.write_text(main.read_text().replace("total >> 8 & 63", "total == 0"))
    kit.shell(folder, "make")
    plain = (folder / "app.bin").stat().st_size
    kit.write_script(folder, flash=plain - 4)
    assert "overflowed" in kit.shell(folder, "make clean && make", check=False).stderr

    for block in re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/guide.md").read_text()):
        done = subprocess.run(
            ["bash", "-ec", WITH_SHORT_SEARCHES + block],
            cwd=folder,
            env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, block + done.stdout + done.stderr
    assert (folder / "app.bin").stat().st_size <= plain - 4
    assert "app.bin" in (folder / "size.md").read_text()
