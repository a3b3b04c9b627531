"""`burnish report`: the page in a real browser, and the training examples."""

import json
import math
import random
import shutil

import pytest
from commands import DENSE, ROOT, burnish, write

from burnish import BurnishError
from burnish.cli.report import report
from burnish.device.ceilings import Ceilings
from burnish.graph.floor import Work
from burnish.judge.verdict import Timing, Verdict
from burnish.problem.candidate import Candidate
from burnish.report import charts
from burnish.report.lineage import Lineage
from burnish.search.result import OURS, Machine, RegionResult, Result, Sequel, Trial
from burnish.store.store import Store

HOSTILE = "</pre></title><script>document.title = 'ran'</script><img src=x>"
CEILINGS = Ceilings(bytes_per_second=4e12, half_flops=8e14, float_flops=6e13)


def saved_run():
    """A compiler's kernel, a slower variant, a model's wrong attempt, and its repair, which wins."""
    store, trials = Store(), []
    history = [("compiler", 4e-4, None), ("compiler", 8e-4, 0), ("a model", None, 0), ("a model", 2e-4, 2)]
    for number, (author, seconds, parent) in enumerate(history):
        candidate = Candidate(name=f"kernel {number}", source=f"# {HOSTILE}\nBLOCK = {number}\n")
        verdict = Verdict(outcome="accepted", timing=Timing(plain=seconds), error=1e-7, trials=("example",))
        verdict = verdict if seconds else Verdict(outcome="wrong", reason=f"row 3 is off {HOSTILE}")
        store.save_verdict("context", candidate, verdict)
        trial = Trial.of(candidate, verdict, None if parent is None else trials[parent].digest)
        trials.append(trial.model_copy(update={"author": author, "idea": f"idea {number}"}))
    work = Work(nbytes=4 * 10**8, half_flops=10**10, float_flops=0)
    tuned = {"before": 1e-3, "after": 2e-4, "floor": 1e-4, "chosen": "kernel 3", "reference": "class Model: ..."}
    result = Result(
        problem=HOSTILE,
        machine=Machine(device="card", burnish="0", torch="0", triton=None),
        winner="plan",
        candidate=Candidate(name="plan", source="PLAN = 1\n", modules={"region_0": candidate.source}),
        verdict=verdict,
        interface={},
        timings={"eager": Timing(plain=3e-3), OURS: Timing(plain=1e-3)},
        failures={"torch.compile": "failed: no compiler"},
        work=work,
        ceilings=CEILINGS,
        floor=2e-4,
        regions=[
            RegionResult(label="softmax", where=HOSTILE, repeats=2, work=work, trials=trials, **tuned),
            RegionResult(label="cumsum", where="", repeats=1, before=5e-4),
        ],
        left_to_pytorch=["topk"],
        notes=["cumsum stays with PyTorch: it spills."],
        sequel=Sequel(authors=["a model"], gain=2, attempts=2, accepted=1, patch="-old line\n+new line\n"),
    )
    store.save_run("key", [], result.model_dump_json())


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-quic"])


def opened(browser, path):
    """With everything unfolded. It asks for no other file, and fits a desk's screen and a phone's."""
    page, seen = browser.new_page(), []
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: seen.append(message.text))
    page.goto(path.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(own => own.open = true)")
    for width in (390, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert seen == [path.as_uri()] and page.locator("script, img").count() == 0
    return page


def section(page, heading):
    return page.locator("section", has=page.get_by_text(heading, exact=True))


def test_a_runs_page_in_a_browser(browser, tmp_path):
    saved_run()
    report(output=tmp_path / "run.html")
    page = opened(browser, tmp_path / "run.html")
    assert page.title() == f"{HOSTILE} · Burnish" and page.inner_text("h1") == HOSTILE
    times = section(page, "Time of one call")
    eager, ours, before, after, *_ = (bar.bounding_box()["width"] for bar in times.locator(".bar").all())
    assert (eager / ours, before / after) == pytest.approx((3, 5), 0.02)
    assert "2.000 ms → 400.0 µs" in times.inner_text()
    dots = [section(page, "Roofline").locator(f"circle.{own}").first.bounding_box()["y"] for own in ("after", "before")]
    assert dots[0] < dots[1]
    search = section(page, "Progress")
    assert [search.locator(f"circle.{style}").count() for style in ("after", "rejected")] == [3, 1]
    assert [step.get_attribute("value") for step in search.locator("li").all()] == ["1", "3", "4"]
    assert search.locator("ins").all_inner_texts() == ["+BLOCK = 2", "+BLOCK = 3"]
    assert f"row 3 is off {HOSTILE}" in section(page, "Errors").inner_text()
    reasons = section(page, "What fell back").inner_text()
    assert all(text in reasons for text in ("it spills", "topk", "failed: no compiler"))
    assert all(text in section(page, "Source").inner_text() for text in (f"# {HOSTILE}\nBLOCK = 3", "+new line"))
    assert "2.00x the speed of the compiler's result" in page.inner_text("main")


def test_a_benchs_page_in_a_browser(browser, tmp_path):
    report([ROOT / "benchmarks/operators-h200.jsonl"], output=tmp_path / "bench.html")
    page = opened(browser, tmp_path / "bench.html")
    assert section(page, "Speed-up").locator(".bar").count() == page.locator("details.problem").count() == 24


def test_training_examples(tmp_path):
    saved_run()
    report(output=tmp_path / "examples.jsonl", examples=True)
    rows = [json.loads(line) for line in (tmp_path / "examples.jsonl").read_text().splitlines()]
    pairs = [(row["kind"], int(row["rejected"][-2]), int(row["chosen"][-2])) for row in rows]
    assert pairs == [("step", 2, 3), ("contrast", 0, 3), ("contrast", 1, 3), ("contrast", 2, 3)]
    assert rows[0]["rejected_verdict"]["outcome"] == "wrong" and rows[0]["chosen_verdict"]["author"] == "a model"
    assert {row["prompt"] for row in rows} == {"class Model: ..."}


@pytest.mark.triton
def test_a_real_run_gives_a_page_and_a_compiler_made_pair(tmp_path):
    assert (
        burnish("optimize", write(tmp_path / "dense.py", DENSE), "--target", "h100", "--budget", "3s").returncode == 0
    )
    done = burnish("report", "--problem", "dense", "-o", tmp_path / "page.html")
    assert done.returncode == 0 and "Untimed: compiled for" in (tmp_path / "page.html").read_text()
    report(output=tmp_path / "examples.jsonl", examples=True)
    (row,) = map(json.loads, (tmp_path / "examples.jsonl").read_text().splitlines())
    assert (row["kind"], row["timed"]) == ("compiled", False) and "layer_norm" in row["prompt"]
    assert row["completion"].startswith("import torch") and "@triton.jit" in row["completion"]


def test_only_a_report_is_replaced(tmp_path):
    with pytest.raises(BurnishError, match="holds no run"):
        report(output=tmp_path / "page.html")
    saved_run()
    for examples in (False, False, True, True):
        report(output=tmp_path / "page.html", examples=examples)
    notes = write(tmp_path / "notes.html", "mine")
    with pytest.raises(BurnishError, match="is not a report of Burnish's"):
        report(output=notes)
    assert notes.read_text() == "mine"


def test_every_mark_lies_within_its_plot():
    draw = random.Random(0)

    def anywhere(low, high):
        return 10 ** draw.uniform(low, high)

    for _ in range(300):
        count, level = draw.choice((1, 2, 7, 400)), anywhere(-6, 1)
        times = [level * draw.choice((1, anywhere(0, 3))) for _ in range(count)]
        verdicts = (Verdict(outcome="accepted", timing=Timing(plain=own)) for own in times)
        trials = [Trial(name="", knobs={}, verdict=verdict) for verdict in verdicts]
        region = RegionResult(label="", where="", repeats=1, floor=draw.choice((None, 0, level)), trials=trials)
        work = Work(nbytes=anywhere(0, 11), half_flops=draw.choice((0, anywhere(0, 15))), float_flops=0)
        plots = (
            charts.progress(region, Lineage(region)),
            charts.roofline(CEILINGS, [charts.Placed("", work, level, None)]),
        )
        for chart in plots:
            assert chart.x_ticks and chart.y_ticks
            for _, x, y, _ in chart.dots:
                assert math.isfinite(x + y) and charts.LEFT <= x <= charts.RIGHT and 0 <= y <= chart.height
