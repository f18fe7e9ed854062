"""The HTML report, read as a browser would read it."""

import math
import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree.ElementTree import TreeBuilder

import pytest

import gemmery
from gemmery._calls.on_demand import family
from gemmery._measuring.profiling import Measurement
from gemmery._measuring.report import Section, write_report
from gemmery.codegen.spec.targets import find_target
from gemmery.runtime.problem import request_of

CARD = SimpleNamespace(name="hip:0", model="MI300X", target=find_target("gfx942"), compute_units=304, simulated=False)
FLOPS, BYTES = 2e12, 2e9


class Page(HTMLParser):
    VOID = ("meta", "link", "br", "wbr")

    def __init__(self, path):
        super().__init__()
        self.tree = TreeBuilder()
        self.feed(path.read_text("utf-8").strip())
        self.root = self.tree.close()
        self.text = text(self.root.find("body"))

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in self.VOID:
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)

    def rows(self, table):
        return [list(map(text, row)) for row in self.root.findall(f".//table[@class='{table}']/tbody/tr")]


def text(element):
    return " ".join("".join(element.itertext()).split())


def section(*seconds, title="a problem", dtype="f16", flops=FLOPS):
    """One instance for each time, or a failure for None. The model takes the first for the best."""
    instances = family(request_of(gemmery.Problem(1, 1, 1, target="gfx942", dtype=dtype))).values()
    measurements = [
        Measurement(instance.record, 1, None if time else "out[0, 0] is <nan>", time, flops, BYTES)
        for instance, time in zip(instances, seconds, strict=False)
    ]
    return Section(title, measurements, {(one.instance.name, 1): (i + 1) / 1e3 for i, one in enumerate(measurements)})


@pytest.fixture
def report(tmp_path):
    def write(*sections):
        write_report(tmp_path / "report.html", CARD, sections)
        return Page(tmp_path / "report.html")

    return write


def test_instances_are_ranked_and_failures_shown(report):
    given = section(8e-3, None, 2e-3)
    slow, failed, fast = (one.instance.name for one in given.measurements)
    page = report(given)
    assert [row[:7] for row in page.rows("instances")] == [
        ["1", fast, "2,000", "1,000", "1,000", "100%", "3,000"],
        ["2", f"{slow} model's choice", "8,000", "250.0", "250.0", "25%", "1,000"],
    ]
    assert f"Failed {failed}out[0, 0] is <nan>" in page.text
    assert page.root.find(".//details") is None


def test_the_plot_puts_points_and_roofs_where_its_axes_say(report):
    page = report(section(4e-3))
    svg = page.root.find(".//svg")

    def read(element, attribute):
        axis = "x" if "x" in attribute else "y"
        labels = [label for label in svg.iter("text") if (label.get("text-anchor") == "middle") == (axis == "x")]
        (p, a), (q, b) = ((float(one.get(axis)[:-1]), math.log(float(one.text.replace(",", "")))) for one in labels[:2])
        return math.exp(a + (float(element.get(attribute)[:-1]) - p) / (q - p) * (b - a))

    point, memory, compute = (svg.find(f"*[@class='{name}']") for name in ("best", "roof memory", "roof compute"))
    assert (read(point, "cx"), read(point, "cy")) == pytest.approx((1000, 500), rel=0.01)
    # An MI300X is rated at 5.3 TB/s, and at 1307.4 TFLOP/s in f16.
    for end in "12":
        assert read(memory, f"y{end}") / read(memory, f"x{end}") == pytest.approx(5.3, rel=0.01)
    assert (read(compute, "x1"), read(compute, "y2")) == pytest.approx((1307.4 / 5.3, 1307.4), rel=0.01)
    assert "roofs are nominal" in page.text and "38% of the roof" in page.text


def test_several_problems_open_with_their_winners_and_fold_the_rest(report):
    page = report(section(4e-3, 2e-3), section(None), section(1e-3, dtype="i8"), section(), section(1e-6, flops=0))
    summary = page.rows("summary")
    assert [row[2] for row in summary] == ["2,000", "\N{EN DASH}", "1,000", "\N{EN DASH}", "1.00"]
    assert summary[0][5:] == ["76%", "50%", "2"] and "1 failed" in summary[1][1]
    winners = page.root.find("body/main/figure")
    assert len(winners.findall(".//circle")) == len(winners.findall(".//*[@class='roof compute']")) == 2
    folded = page.root.findall(".//details")
    assert len(folded) == 5 and not any("open" in details.attrib for details in folded)
    assert {link.get("href") for link in page.root.iter("a")} == {f"#{one.find('div').get('id')}" for one in folded}


def test_the_page_stands_alone_and_text_stays_text(report):
    title = 'where(acc <b, "<img src=x>", a & b) {{ 1 + 1 }}'
    for page in (report(section(1e-3, title=title)), report(section(1e-3, title=title), section(1e-3))):
        assert title in page.text
        elements = list(page.root.iter())
        assert not any(each.tag == "script" or "src" in each.attrib for each in elements)
        assert all(each.get("href", "#").startswith(("#", "data:")) for each in elements)
        assert "url(" not in text(page.root.find(".//style"))


def test_profile_in_the_simulator_says_so_and_ranks_by_the_model(tmp_path):
    catalog = gemmery.build(gemmery.Spec(dtypes="f16", tiles=(32, 64, 64)), "gfx942", out=tmp_path / "catalog")
    command = [sys.executable, "-m", "gemmery", "profile", catalog.path, "-m64", "-n64", "-k64", "--device=sim:gfx942"]
    subprocess.run([*command, "--html", tmp_path / "report.html"], check=True)
    page = Page(tmp_path / "report.html")
    assert "simulator gives no timings" in page.text and "64x64x64, f16 x f16" in page.text
    verdicts = catalog.explain(gemmery.Problem(64, 64, 64, target="gfx942"))
    verdicts.sort(key=lambda verdict: verdict.estimate.seconds)
    for (_, name, _, modelled, registers, lds), verdict in zip(page.rows("instances"), verdicts, strict=True):
        record = verdict.instance
        assert (name, int(registers)) == (record.name, record.build.registers)
        expected = verdict.estimate.seconds * 1e6, record.lds_bytes / 1024
        assert (float(modelled), float(lds)) == pytest.approx(expected, rel=0.01)

    refused = subprocess.run([*command, "--html", tmp_path / "absent/report.html"], capture_output=True, text=True)
    assert refused.returncode == 1 and "there is no folder" in refused.stderr and not refused.stdout
