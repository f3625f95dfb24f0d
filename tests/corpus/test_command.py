import pickle

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import FlagEdits
from mlcompopt.corpus.command import Command
from mlcompopt.toolchains.configuration import Kind


def edited(line, **edits):
    return " ".join(Command.parse(line.split(), FlagEdits(**edits)).arguments)


@pytest.mark.parametrize(
    ("delete", "left"),
    [
        ("-g", "-triple arm -O2 -y=1 -mllvm -t=5 -target-feature -sse -fPIC"),
        ("-triple", "-g -O2 -y=1 -mllvm -t=5 -target-feature -sse -fPIC"),
        ("-O2", "-g -triple arm -y=1 -mllvm -t=5 -target-feature -sse -fPIC"),
        ("-t", "-g -triple arm -O2 -y=1 -target-feature -sse -fPIC"),
        ("-t=", "-g -triple arm -O2 -y=1 -target-feature -sse -fPIC"),
        ("-t=5", "-g -triple arm -O2 -y=1 -target-feature -sse -fPIC"),
        ("-mllvm", "-g -triple arm -O2 -y=1 -target-feature -sse -fPIC"),
        ("-target-feature -sse", "-g -triple arm -O2 -y=1 -mllvm -t=5 -fPIC"),
        ("-t=6", "-g -triple arm -O2 -y=1 -mllvm -t=5 -target-feature -sse -fPIC"),
        ("-f", "-g -triple arm -O2 -y=1 -mllvm -t=5 -target-feature -sse -fPIC"),
    ],
)
def test_deleting_takes_a_flag_and_its_value_only(delete, left):
    line = "-cc1 -g -triple arm -O2 -y=1 -mllvm -t=5 -target-feature -sse -fPIC"
    assert edited(line, delete=[delete]) == left


def test_replacing_keeps_each_flags_spelling_and_adds_none():
    replace = {"-fprofile-use=": "/b", "-triple": "x86", "-t": "9", "-absent": "1"}
    line = "-fprofile-use=a -triple arm -mllvm -t=5 -g"
    assert edited(line, replace=replace) == "-fprofile-use=/b -triple x86 -mllvm -t=9 -g"


def test_added_flags_come_last_and_are_not_deleted():
    command = Command.parse(["-cc1", "-O2", "-g"], FlagEdits(add=["-O2", "-Oz"], delete=["-O2"]))
    assert command == Command(("-g", "-O2", "-Oz"), is_cc1=True)
    assert command.optimization_level == "-Oz"
    assert pickle.loads(pickle.dumps(command)) == command


@pytest.mark.parametrize(
    "flags",
    [
        "-Xclang -fembed-bitcode=all",
        "-MD -MF a.d -MT a.o -MFb.d -MJa.json -Wp,-MMD,a.d",
        "-o a.o -oa.o -c -flto=thin -gsplit-dwarf -ftime-trace=a.json --save-temps",
        "-Xclang -dependency-file -Xclang a.d",
        "-mllvm -enable-ml-inliner=release",
        "-Xclang -mllvm -Xclang -enable-ml-inliner=release",
    ],
)
def test_other_outputs_and_other_advisors_are_taken_out(flags):
    assert edited(f"-Oz {flags} -Xclang -a -opaque-pointers") == "-Oz -Xclang -a -opaque-pointers"


def test_placeholders_are_filled_and_the_input_is_given_once():
    override = ["{context.module_full_path}", "-fprofile-use={context.module_full_path}.p", "-D{a}"]
    override.append("-fthinlto-index={context.thinlto_full_path}")
    argv = Command.parse(override, FlagEdits()).argv("/m.bc", "/i.bc", "o", Kind.NO_LTO)
    assert " ".join(argv) == (
        "-c -fprofile-use=/m.bc.p -D{a} -fthinlto-index=/i.bc -mllvm -thinlto-assume-merged "
        "-x ir /m.bc -o o"
    )


@pytest.mark.parametrize(
    "edits",
    [{"add": "-Oz"}, {"add": ["Oz"]}, {"delete": [1]}, {"replace": ["-a"]}, {"replace": {"-a": 1}}],
)
def test_mistyped_edits_are_refused(edits):
    with pytest.raises(UserError, match="The flags to"):
        FlagEdits(**edits)
