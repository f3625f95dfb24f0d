import json
from html.parser import HTMLParser

from mlcompopt.measure.report import FunctionChange, ModuleSizes
from mlcompopt.run.reporting import write_report
from mlcompopt.validation.lending.timeline import USES, Slot, Timeline
from tests.run.reporting.kit import by_module, report, write_run
from tests.support import mlcompopt


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def write_timeline(root, node):
    timeline = Timeline(0)
    for second in range(50):
        timeline.mark(Slot(node, 0), USES[second % 5], second)
        timeline.mark(Slot("other", 0), USES[second % 3], second)
    (root / "timeline.json").write_text(json.dumps(timeline.to_json(50)))


def test_the_page_is_whole_offline_and_keeps_names_as_text(tmp_path):
    name = "<script>$x^$ {{ 7 * 7 }} &amp;"
    grew = [ModuleSizes(name, name + "\udcff", 0, 50)]
    reports = [report(1, 9_500), report(2, 9_000, [name], grew_most=grew)]
    root = write_run(tmp_path / "<b>run", reports, test=report(2, 9_100), compiler=name)
    write_timeline(root, name)
    page = Page(write_report(root))
    assert page.tags.count("svg") == 3 and "script" not in page.tags
    assert all(link.startswith("#") for link in page.links)
    assert page.text.count(name) == 3 and "<b>run" in page.text
    for words in ("10.0% smaller", "9.0% smaller", "winner.cpp", "machine 2, CPU 0", "idle 10.0%"):
        assert words in page.text


def test_the_page_has_the_rivals_and_the_functions_of_a_module_that_grew(tmp_path):
    grew = [ModuleSizes("app", "loser.cpp", 100, 130, [FunctionChange("f<T>()", 20, 50, [])])]
    reports = [by_module(0, [50] * 6, role="builtin"), by_module(3, [90] * 6, grew_most=grew)]
    text = " ".join(Page(write_report(write_run(tmp_path, reports))).text.split())
    assert "builtin5,7005.0%5.0% to 5.0%-4.0%" in text and "f<T>(): 20 to 50" in text


def test_a_long_run_makes_a_small_page(tmp_path):
    reports = [report(step, 9_000 + step % 97, best=not step) for step in range(3_000)]
    assert write_report(write_run(tmp_path, reports, rounds=20_000)).stat().st_size < 300_000


def test_the_command_reports_on_a_run_that_has_just_begun(tmp_path):
    write_run(tmp_path, rounds=0, stop_reason=None)
    (tmp_path / "validation_cache").mkdir()
    (tmp_path / "timeline.json").write_text('{"spans": [[0]]}')
    done = mlcompopt("report", f"--root_dir={tmp_path}")
    assert "No snapshot has been validated yet" in done.stdout and "timeline.json" in done.stderr
    assert "not finished" in Page(tmp_path / "report.html").text
