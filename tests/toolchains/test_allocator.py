"""The register allocator's advisors, on real questions from real compilers."""

import random
import struct
import subprocess

import numpy as np
import pytest

from mlcompopt.deploy.exporting import export
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.functions import functions_of
from mlcompopt.toolchains.llvm.allocator import SIZES, Eviction, Priority
from mlcompopt.toolchains.llvm.channel import advised_compile
from mlcompopt.toolchains.policy import Policy
from tests.programs import crowded

_MAIN = (
    "int printf(const char*, ...); long crowd0(long), crowd1(long), total;\n"
    "void note(long x) { total = total * 31 + x; }\n"
    'int main() { note(crowd0(5)); note(crowd1(9)); printf("%ld", total); }\n'
)


def weights(advisor, seed, spread=2):
    rng = random.Random(seed)
    return tuple(rng.gauss(0, spread) for _ in range(SIZES[advisor]))


class Recording:
    def __init__(self, advisor):
        self.advisor, self.flags, self.asked = advisor, advisor.flags, []

    def responder(self, header, function):
        reply = self.advisor.responder(header, function)
        return lambda raw: self.asked.append((header, raw, reply(raw))) or self.asked[-1][2]


def compiled(toolchain, folder, eviction, priority, *flags):
    (folder / "a.c").write_text(crowded(2))
    advisors = [Recording(Eviction(eviction)), Recording(Priority(priority))]
    argv = [*toolchain.driver, "-Oz", "-fwrapv", "-fPIC", *flags, "-c", "a.c", "-o", "a.o"]
    advised_compile(argv, advisors, folder)
    return functions_of((folder / "a.o").read_bytes()), *(each.asked for each in advisors)


def test_any_weights_give_legal_replies_and_the_same_results(toolchain, tmp_path):
    (tmp_path / "main.c").write_text(_MAIN)
    subprocess.run(["gcc", "-fwrapv", "-c", "main.c"], cwd=tmp_path, check=True)
    results, codes = set(), set()
    for seed, spread in enumerate((0, 1, 3, 300)):
        tables = ({"": weights(name, seed, spread)} for name in SIZES)
        functions, evictions, priorities = compiled(toolchain, tmp_path, *tables)
        assert evictions and priorities
        for header, raw, reply in evictions:
            assert header.reader("mask")(raw)[struct.unpack("q", reply)[0]]
        assert all(0 <= struct.unpack("f", reply)[0] < 2**32 for *_, reply in priorities)
        results.add(subprocess.check_output("gcc main.o a.o && ./a.out", shell=True, cwd=tmp_path))
        codes.add(functions["crowd0"].checksum)
    assert len(results) == 1 and len(codes) > 2


def test_a_functions_own_weights_change_only_that_function(wheel, tmp_path):
    general = {"": weights("eviction", 0, 0)}, {"": weights("priority", 0, 0)}
    before, *_ = compiled(wheel, tmp_path, *general)
    after, *_ = compiled(
        wheel, tmp_path, general[0], general[1] | {"crowd1": weights("priority", 1)}
    )
    assert before["crowd0"] == after["crowd0"] and before["crowd1"] != after["crowd1"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["saved_model", "tflite"])
def test_the_models_reply_as_the_launcher_does(wheel, tmp_path, form):
    import tensorflow as tf

    tables = {name: {"": weights(name, 7, 1)} for name in SIZES}
    _, *asked = compiled(wheel, tmp_path, *tables.values(), "--target=thumbv7em-none-eabi")
    export(Policy((), (), config=Configuration("plain", **tables)), form, tmp_path / "model")
    for name, questions in zip(SIZES, asked, strict=True):
        output, code = ("index_to_evict", "q") if name == "eviction" else ("priority", "f")
        if form == "tflite":
            path = tmp_path / "model" / name / "model.tflite"
            assert b"Flex" not in path.read_bytes()
            assert f'"{output}"' in path.with_name("output_spec.json").read_text()
            action = tf.lite.Interpreter(str(path)).get_signature_runner("action")
            specs = {n: (d["dtype"], d["shape"]) for n, d in action.get_input_details().items()}
        else:
            model = tf.saved_model.load(str(tmp_path / "model" / name))
            action = model.signatures["action"]
            inputs = action.structured_input_signature[1]
            specs = {n: (s.dtype.as_numpy_dtype, s.shape) for n, s in inputs.items()}
        for header, raw, reply in questions[:150]:
            assert all(
                header.tensors[n].format[-1] == "fq"[t == np.int64] for n, (t, _) in specs.items()
            )
            given = {
                n: np.array(header.reader(n)(raw), t).reshape(s) for n, (t, s) in specs.items()
            }
            answer = np.array(action(**given)[output]).tolist()
            assert answer == pytest.approx(
                struct.unpack(code, reply), abs=0.5 if code == "q" else 2
            )
