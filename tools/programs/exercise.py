"""Usage: exercise.py NAME BINARY

Gives one of the benchmark's programs real work, and exits with 0 if its results are right.
"""

import bz2
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_NINJA = """
rule join
  command = cat $in > $out
sources = a.txt b.txt
build ab: join a.txt b.txt
build all: join ab ab | a.txt
"""
_LUA = """
local words, counts = {}, setmetatable({}, {__index = function() return 0 end})
for word in ("b a c a b a"):gmatch("%a+") do counts[word] = counts[word] + 1 end
for word, count in pairs(counts) do words[#words + 1] = ("%s=%d"):format(word, count) end
table.sort(words)
local squares = coroutine.wrap(function() for i = 1, 9 do coroutine.yield(i * i) end end)
for i = 1, 20000 do local _ = {tostring(i)} end
local copy = load(string.dump(function(x) return x // 2 | 8 end))
print(table.concat(words, ","), squares() + squares(), copy(7), pcall(error), utf8.len("é"))
"""
_JAVASCRIPT = """
var counts = {};
"b a c a b a".replace(/\\w+/g, function (word) { counts[word] = (counts[word] || 0) + 1; });
for (var i = 0; i < 20000; ++i) [String(i)];
try { null.x; } catch (error) { counts.error = error.name; }
print(JSON.stringify(counts), [3, 1, 2].sort().join(""), (1 / 3).toFixed(3), Date.UTC(2000, 1));
"""


def output(*argv: object, given: bytes = b"") -> bytes:
    words = list(map(str, argv))
    return subprocess.run(words, input=given, stdout=subprocess.PIPE, check=True, timeout=60).stdout


def works(name: str, binary: Path) -> bool:
    match name:
        case "ninja":
            for file, text in {"build.ninja": _NINJA, "a.txt": "a", "b.txt": "b"}.items():
                Path(file).write_text(text)
            output(binary)
            return (
                Path("all").read_text() == "abab"
                and b"no work to do" in output(binary)
                and b"2 files" in output(binary, "-t", "clean")
            )
        case "yaml-cpp":
            given = b"a: &x [1, 'two']\nb:\n  - *x\n  - >\n    some\n    text\n"
            return (
                output(binary, given=given) == b'a: &1 [1, two]\nb:\n  - *1\n  - "some text\\n"\n'
            )
        case "lua":
            return output(binary, "-", given=_LUA.encode()) == b"a=3,b=2,c=1\t5\t11\tfalse\t1\n"
        case "bzip2":
            text = b"".join(b"%d squared is %d\n" % (n, n * n) for n in range(20000))
            packed = output(binary, "-c", given=text)
            return bz2.decompress(packed) == text == output(binary, "-dc", given=packed)
        case "firmware" | "endpoint" | "camera" | "panel":
            board = ["-M", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting"]
            return output("qemu-system-arm", *board, "-kernel", binary) == b""
        case "jsoncpp":
            value = {"a": [1, -2.5, None, True], "b": {"c": "d\n"}}
            Path("in.json").write_text(json.dumps(value))
            output(binary, "in.json")
            return json.loads(Path("in.rewrite").read_text()) == value
        case "mujs":
            Path("in.js").write_text(_JAVASCRIPT)
            counts, *rest = output(binary, "in.js").split()
            expected = {"a": 3, "b": 2, "c": 1, "error": "TypeError"}
            return json.loads(counts) == expected and rest == [b"123", b"0.333", b"949363200000"]
        case "cpptoml":
            parsed = json.loads(output(binary, given=b'a = 7\n[b]\nc = "d"\n'))
            c = {"type": "string", "value": "d"}
            return parsed == {"a": {"type": "integer", "value": "7"}, "b": {"c": c}}
        case "lzip":
            text = b"".join(b"%d squared is %d\n" % (n, n * n) for n in range(20000))
            packed = output(binary, "-c", given=text)
            return len(packed) < len(text) / 3 and output(binary, "-dc", given=packed) == text
        case "gperf":
            words = [b"if", b"else", b"while", b"return", b"for"]
            table = output(binary, given=b"\n".join(words) + b"\n")
            return b"TOTAL_KEYWORDS 5" in table and all(b'"%s"' % word in table for word in words)
        case "vim":
            Path("in.txt").write_text("pear 3\napple 1\nfig 2\n")
            edits = ["sort", r"%s/\d/\=submatch(0) * 7/", "normal ggyyGp", "wq"]
            output(binary, "-u", "NONE", "-i", "NONE", "-Nes", *(f"+{e}" for e in edits), "in.txt")
            return Path("in.txt").read_text() == "apple 7\nfig 14\npear 21\napple 7\n"
    sys.exit(f"There is no program {name!r}.")


if __name__ == "__main__":
    program = Path(sys.argv[2]).absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(0 if works(sys.argv[1], program) else "The results are wrong.")
