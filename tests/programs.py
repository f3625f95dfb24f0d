"""Small generated C and C++ programs that give the inliner real choices, as corpora."""

import itertools
import json
import random
import subprocess

import numpy as np

from mlcompopt.toolchains.policy import Policy

_HEADER = """
void sink(long);
void* grab(unsigned long);
template <class T> struct Vec {
  T* data = nullptr;
  long size = 0, room = 0;
  T& at(long i) { if (i >= size) sink(i); return data[i]; }
  void grow() {
    room = room * 2 + 4;
    T* next = (T*)grab(room * sizeof(T));
    for (long i = 0; i < size; ++i) next[i] = data[i];
    data = next;
  }
  void push(T value) { if (size == room) grow(); data[size++] = value; }
  T sum() { T total = 0; for (long i = 0; i < size; ++i) total += at(i); return total; }
};
"""
_KEPT = "__attribute__((used, retain))"


def source(seed):
    """A translation unit that needs no headers. Each seed gives another."""
    rng = random.Random(seed)
    lines = [_HEADER]
    helpers = rng.randint(8, 14)
    for number in range(helpers):
        steps = [
            rng.choice(
                [
                    f"x = x * {rng.randint(3, 99)} + y;",
                    f"sink(x + {rng.randint(1, 99)});",
                    f"if (y > {rng.randint(1, 9)}) sink(y);",
                    f"x += h{seed}_{rng.randrange(number)}(y, x);" if number else "x ^= y;",
                ]
            )
            for _ in range(rng.choice([1, 1, 2, 3, 5, 8]))
        ]
        lines.append(
            f"inline long h{seed}_{number}(long x, long y) {{ {''.join(steps)} return x; }}"
        )
    for number in range(rng.randint(4, 7)):
        kind = rng.choice(["int", "long", "short"])
        calls = "".join(
            f"v.push(h{seed}_{rng.randrange(helpers)}(a, {rng.choice(['b', '1', '7'])}));"
            for _ in range(rng.randint(1, 3))
        )
        lines.append(f"long f{seed}_{number}(Vec<{kind}>& v, long a, long b) {{")
        lines.append(f"  {calls} return v.sum(); }}")
    return "\n".join(lines) + "\n"


def c_source(seed):
    """The helpers of `source` as C, whose bodies stay however often they are inlined."""
    helpers = [line for line in source(seed).splitlines() if line.startswith("inline ")]
    return "\n".join(["void sink(long);", *(h.removeprefix("inline ") for h in helpers), ""])


def sparse_switches(count=8):
    """C in which -Oz makes jump tables that are mostly holes, as in many a protocol's parser."""
    cases = "".join(f"case {n * n}: note(x + {n}); break;" for n in range(7))
    return "".join(
        f"{_KEPT} void parse{n}(int kind, long x) {{ switch (kind) {{ {cases} }} note({n}); }}\n"
        for n in range(count)
    )


def small_helpers(count=16):
    """C with helpers that -Oz leaves, and that are smaller inlined, where a constant folds them."""
    terms = "(x * {0} + y) ^ (x >> 3) ^ (y * y + {0}) ^ (x / (y | 1)) ^ (x << (y & 7))"
    return "".join(
        f"static long help{n}(long x, long y) {{ return {terms.format(n + 3)}; }}\n"
        f"{_KEPT} void user{n}(long x) {{ note(help{n}(x, 2)); note(help{n}(7, x)); }}\n"
        for n in range(count)
    )


def make_corpus(folder, toolchain, seeds, c_seeds=()):
    """A corpus of a module for each seed, compiled by `-c -Oz`. Its sources lie beside them."""
    folder.mkdir(parents=True)
    files = {folder / f"unit{seed}.cpp": source(seed) for seed in seeds}
    files |= {folder / f"unit{seed}.c": c_source(seed) for seed in c_seeds}
    front_end = ["-Oz", "-c", "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
    for file, text in files.items():
        file.write_text(text)
        subprocess.run([*toolchain.driver, *front_end, file.name], cwd=folder, check=True)
    names = [file.stem for file in files]
    description = {"modules": names, "has_thinlto": False, "global_command_override": ["-c", "-Oz"]}
    (folder / "corpus_description.json").write_text(json.dumps(description))
    return folder


def cost_policy(limit):
    """A policy that inlines where clang's cost estimate is under `limit`."""
    layer = np.array([[-1.0]]), np.array([np.arcsinh(limit - 0.5)])
    return Policy(("cost_estimate",), (layer,), "any clang")


def random_policy(features, seed=0):
    """A policy of the usual shape that gives both answers on real code."""
    rng = np.random.default_rng(seed)
    sizes = [len(features), 64, 32, 1]
    layers = [
        (rng.normal(0, 0.3 / inputs**0.5, (inputs, outputs)), rng.normal(0, 0.1, outputs))
        for inputs, outputs in itertools.pairwise(sizes)
    ]
    # One strong path through the network carries the cost estimate, raised to pass the ReLUs.
    layers[0][0][features.index("cost_estimate"), 0] = 1.0
    layers[0][1][0] = 20.0
    for weights, _ in layers[1:]:
        weights[0, :] = 0.0
    layers[1][0][0, 0], layers[2][0][0, 0], layers[2][1][0] = 1.0, -1.0, 24.0
    return Policy(tuple(features), tuple(layers), "any clang")


def crowded(count=6):
    """C whose functions keep more values alive across calls than there are registers."""
    text = "void note(long);\n"
    for number in range(count):
        rng, names = random.Random(number), [f"v{n}" for n in range(12)]
        start = "".join(f"long {name} = x * {rng.randint(3, 999)};" for name in names)
        body = "".join(
            "if ({} & 4) {{ {} += {} ^ i; note({}); }} else {} -= {};".format(*rng.sample(names, 6))
            for _ in range(8)
        )
        loop = f"for (long i = 0; i < x; ++i) {{ {body} }}"
        text += (
            f"{_KEPT} long crowd{number}(long x) {{ {start} {loop} return {'^'.join(names)}; }}\n"
        )
    return text
