import shutil
import subprocess
import sys

import pytest

from mlcompopt.toolchains import outlining
from mlcompopt.toolchains.outlining import Settings, outline
from tests.toolchains.outlining.kit import file_of

BODY = "push {r4, lr}; str r0, [r0, #$]; ldr r2, [r0, #400]; mla r1, r2, r3, r1; pop {r4, pc}"


def test_settings_survive_json():
    settings = Settings(passes=("tails",), kept=("f",), shared=(("tail", "bx lr"),), window=0)
    assert Settings.from_json(settings.to_json()) == settings
    assert Settings.from_json("{}") == Settings()


@pytest.mark.parametrize(
    "text",
    [
        *("[]", '{"version": 2}', '{"speed": 1}', '{"passes": ["magic"]}', '{"kept": "f"}'),
        *('{"window": -1}', '{"rounds": "2"}', '{"kept": [1]}', '{"shared": ["tail"]}'),
    ],
)
def test_wrong_settings_are_refused(text):
    with pytest.raises(ValueError):
        Settings.from_json(text)


@pytest.mark.parametrize("entry", ["", "__main__.py"])
def test_a_copy_of_the_folder_works_under_any_name(entry, tmp_path):
    copy = shutil.copytree(outlining.__path__[0], tmp_path / "third party-1.0")
    text = file_of("thumb2", BODY)
    comment = b"@ caf\xe9\n"
    (tmp_path / "code.s").write_bytes(text.encode() + comment)
    (tmp_path / "settings.json").write_text(Settings().to_json())
    command = [sys.executable, "-I", "-S", copy / entry, "settings.json", "code.s"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert outline(text, Settings()) != text
    assert (tmp_path / "code.s").read_bytes() == outline(text, Settings()).encode() + comment


@pytest.mark.parametrize("arguments", [[], ["none.json", "code.s"], ["settings.json", "none.s"]])
def test_wrong_arguments_get_one_line(arguments, tmp_path):
    (tmp_path / "settings.json").write_text("{}")
    command = [sys.executable, "-I", "-S", *outlining.__path__, *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
