import csv
import dataclasses
import json
import re
import subprocess

import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Module, open_corpus
from mlcompopt.measure.overlap import without_overlap
from mlcompopt.measure.report import ModuleSizes, Report, bootstrap_interval
from mlcompopt.run.reporting import write_scores
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm.estimate import linked_size
from mlcompopt.validation.evaluation import evaluate
from tests.programs import cost_policy, source
from tests.support import mlcompopt
from tests.validation.kit import corpus_of, files_of, validate


def sizes_by_hand(wheel, corpus, folder, *flags):
    folder.mkdir()
    objects = [folder / f"{module.name}.o" for module in corpus.modules]
    for module, path in zip(corpus.modules, objects, strict=True):
        subprocess.run([*wheel.driver, "-c", "-Oz", *flags, module.bitcode, "-o", path], check=True)
    total = sum(object_size(path.read_bytes()) for path in objects)
    return total, linked_size(objects, folder)


def test_figures_match_independent_compiles(pool, wheel, held, tmp_path):
    ticks = []
    report = evaluate(
        pool, wheel, [held], cost_policy(10**6), threshold=200, progress=lambda *t: ticks.append(t)
    )
    sizes = report.sizes
    # A file of recorded replies stands in for a policy that always inlines.
    (tmp_path / "replies.in").write_bytes((1).to_bytes(8, "little") * 10_000)
    always = ["-enable-ml-inliner=release", f"-inliner-interactive-channel-base={tmp_path}/replies"]
    for name, options in (
        ("default", []),
        ("threshold", ["-inline-threshold=200"]),
        ("policy", always),
    ):
        flags = [word for option in options for word in ("-mllvm", option)]
        found = getattr(sizes, f"{name}_size"), getattr(sizes, f"{name}_linked_size")
        assert found == sizes_by_hand(wheel, held, tmp_path / name, *flags), name
    assert len({sizes.default_size, sizes.threshold_size, sizes.policy_size}) == 3
    assert report.reduction_interval[0] <= report.reduction <= report.reduction_interval[1]
    assert report.grew_most[0].growth == max(module.growth for module in report.by_module)
    assert ticks == sorted(ticks) and ticks[-1] == (12, 12)
    assert Report.from_json(json.loads(json.dumps(report.to_json()))) == report.abridged()


def test_each_corpus_is_linked_alone_as_validation_does(running, pool, wheel, held, tmp_path):
    files = list(files_of(held).items())
    halves = [
        corpus_of(tmp_path / "a/held", dict(files[:2])),
        corpus_of(tmp_path / "b/held", dict(files[2:])),
    ]
    report = evaluate(pool, wheel, [*halves, halves[0]], cost_policy(10))
    assert list(report.corpora) == ["a/held", "b/held"]
    apart = [sizes_by_hand(wheel, half, half.path / "objects")[1] for half in halves]
    assert [sizes.default_linked_size for sizes in report.corpora.values()] == apart
    assert report.sizes.default_linked_size == sum(apart)
    with running(halves) as runner:
        assert validate(runner, cost_policy(10)).corpora == report.corpora


def test_what_plain_clang_fails_on_is_left_out_and_named(pool, wheel, held, tmp_path, caplog):
    files = files_of(held) | {"garbage": b"BC\xc0\xde nonsense", "missing": b""}
    corpus = corpus_of(tmp_path / "held", files)
    corpus.modules[-1].bitcode.unlink()
    report = evaluate(pool, wheel, [corpus], cost_policy(10))
    assert report.corpora == evaluate(pool, wheel, [held], cost_policy(10)).corpora
    assert [problem.module for problem in report.left_out_modules] == ["garbage", "missing"]
    assert report.failed == 0 and "held/garbage" in caplog.text and "held/missing" in caplog.text
    with pytest.raises(UserError, match="No held-out module compiles"):
        evaluate(pool, wheel, [corpus_of(tmp_path / "bad", {"x": b"BC\xc0\xde"})], cost_policy(10))


def test_modules_for_several_targets_get_no_false_linked_size(pool, wheel, tmp_path, caplog):
    for number, target in enumerate(["x86_64", "aarch64", "aarch64"]):
        path = tmp_path / f"m{number}.bc"
        argv = [*wheel.clang, f"--target={target}-linux-gnu", "-xc++", "-Oz", "-emit-llvm", "-c"]
        subprocess.run([*argv, "-", "-o", path], input=source(number), text=True, check=True)
        command = ["-cc1", "-triple", f"{target}-unknown-linux-gnu", "-emit-obj", "-Oz"]
        (tmp_path / f"m{number}.cmd").write_text("\0".join(command))
    (tmp_path / "corpus_description.json").write_text(json.dumps({"modules": ["m0", "m1", "m2"]}))
    report = evaluate(pool, wheel, [open_corpus(tmp_path)], cost_policy(10))
    assert report.sizes.modules == 3 and report.unlinked and "several targets" in caplog.text
    assert report.sizes.default_linked_size == report.sizes.default_size


def test_overlap_is_found_by_content(running, pool, wheel, held, train_corpus, tmp_path, caplog):
    train = open_corpus(train_corpus)
    mixed = corpus_of(tmp_path / "mixed", files_of(held) | {"renamed": train.modules[3].bitcode})
    report = evaluate(pool, wheel, [mixed], cost_policy(10), training_corpora=[train])
    assert (report.overlapping, report.sizes.modules) == (1, 4) and "renamed" in caplog.text
    with pytest.raises(UserError, match="Every module of"):
        running([held, train], [train])


def test_overlap_hashes_only_likely_twins(tmp_path, monkeypatch):
    others = {f"size{n}": bytes(n) for n in range(50)} | {"middle": b"x" * 20_000}
    train = corpus_of(tmp_path / "train", others | {"twin": bytes(20_000)})
    held = corpus_of(tmp_path / "held", {"same": bytes(20_000), "near": b"x" + bytes(19_999)})
    hashed, digest = [], Module.digest
    monkeypatch.setattr(Module, "digest", lambda self: hashed.append(self.name) or digest(self))
    (kept,) = without_overlap([held], [train])
    assert [module.name for module in kept.modules] == ["near"]
    assert sorted(hashed) == ["near", "same", "twin"]


def test_the_interval_weighs_modules_by_bytes():
    alike = [ModuleSizes("c", str(n), 100 * n, 90 * n) for n in range(1, 30)]
    assert bootstrap_interval(alike) == pytest.approx((0.1, 0.1))
    low, high = bootstrap_interval([*alike, ModuleSizes("c", "giant", 10**7, 2 * 10**7)])
    assert low < -0.9 and high == pytest.approx(0.1)


def test_the_command_writes_json_and_csv(held, tmp_path):
    corpus = corpus_of(tmp_path / "c", {"=SUM(1,2)": held.modules[0].bitcode, "bad": b"BC\xc0\xde"})
    cost_policy(10).save(tmp_path / "policy")
    flags = [f"--data_path={corpus.path}", f"--policy_path={tmp_path}/policy", "--num_workers=1"]
    for name in ("out.json", "new/out.csv"):
        done = mlcompopt(
            "evaluate", *flags, "--clang_path=wheel", f"--output_path={tmp_path / name}"
        )
    line = json.loads((tmp_path / "out.json").read_text())
    assert (line["modules"], line["failed"], line["left_out"]) == (1, 0, 1)
    assert f"{line['policy_linked_size']:,}" in done.stdout and "c/bad" in done.stdout
    good, bad = csv.DictReader((tmp_path / "new/out.csv").read_text().splitlines())
    assert (good["module"], int(good["policy_size"])) == ("'=SUM(1,2)", line["policy_size"])
    assert bad["status"] == "left out"


def test_several_policies_are_paired_and_what_grew_is_named(train_corpus, tmp_path, capsys):
    paths = [tmp_path / "mild", tmp_path / "eager"]
    for path, limit in zip(paths, (30, 10**6), strict=True):
        cost_policy(limit).save(path)
    output = {"output_path": tmp_path / "both.json", "quiet": False}
    mild, eager = api.evaluate(train_corpus, paths, clang_path="wheel", **output)
    lead = json.loads((tmp_path / "both.json").read_text())["policies"][1]["lead"]
    assert lead["value"] == pytest.approx(eager.linked_reduction - mild.linked_reduction)
    assert lead["low"] < lead["value"] < lead["high"] < 0
    assert f"{lead['low']:.1%} to {lead['high']:.1%}" in capsys.readouterr().out
    own, (cost,) = mild.against["no policy"], mild.ranked.values()
    assert own.low < own.value == mild.linked_reduction < own.high
    assert sum(size for _, size in cost.shares) == pytest.approx(mild.sizes.policy_linked_size)

    write_scores({"mild": mild, "=eager": eager}, tmp_path / "both.csv")
    rows = [*csv.DictReader((tmp_path / "both.csv").read_text().splitlines())]
    grown = [row for row in rows if float(row["reduction"]) < 0 and row["policy"] == "'=eager"]
    assert len(rows) == 16 and len(grown) == eager.grown > 0
    for row in grown:
        seed = row["module"].removeprefix("unit")
        assert re.match(rf"([fh]{seed}_\d+|Vec<\w+>::\w+)\(.*?\) \+\d+", row["grew"]), row
    write_scores({"mild": mild, "a|b": eager}, tmp_path / "both.md")
    assert f"| a\\|b | {eager.sizes.policy_linked_size:,} |" in (tmp_path / "both.md").read_text()


def test_split_warns_of_a_part_that_is_too_small_for_an_interval(tmp_path, caplog):
    corpus = corpus_of(tmp_path / "all", {f"m{n}": bytes(n + 1) for n in range(20)})
    api.split(corpus.path, tmp_path / "parts", validation_fraction=0.3, test_fraction=0.25)
    (warning,) = caplog.messages
    assert "test part has 5 of the 6 modules" in warning and "--test_fraction" in warning


def test_the_command_refuses_bad_input(held, tmp_path):
    dataclasses.replace(cost_policy(10), features=("unheard_of",)).save(tmp_path / "policy")
    flags = [f"--data_path={held.path}", "--clang_path=wheel"]
    for more, message in [
        ([], "--policy_path is required"),
        (["--policy_path=x", "--output_path=out.txt"], "ends in .json, .csv or .md"),
        ([f"--policy_path={tmp_path}/policy"], "unheard_of"),
    ]:
        done = mlcompopt("evaluate", *flags, *more, check=False)
        assert done.returncode == 1 and message in done.stderr
