"""The page, and the command that writes it, on real runs of the toy trainer and in a real browser."""

import json
import math
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from campaign.job.launch import NAME as LAUNCHED_STAGE
from campaign.journal.curves import read_curve
from campaign.journal.layout import RunDir
from campaign.report.summary import summarize
from tests.report.staged import DIVERGED, FINISHED, SWAPPED, steady
from tests.support.campaigns import toy

pytestmark = pytest.mark.xdist_group("report")

MARKUP = """</pre></title></svg><img src="missing.png"><b id="made">&amp; {{ 7 * 7 }}"'"""


def marks(browser, section, kind):
    return sum(browser.each(f"#{section} .pin.{kind}", "+e.dataset.incidents"))


def curve(project, stage="train", attempt=1):
    return read_curve(RunDir(project.dir).curve(stage, attempt))


def until_steps_take_time(project, stage="train"):
    """A step is timed when its line is read, and a job that was stalled reads many at once."""
    project.wait(lambda: len({point.time for point in curve(project, stage)}) > 10, "steps at many times")


def trainers_record(project, began, ended):
    """Node-seconds by the toy's trace. Steps after the one that the next attempt starts from are redone.

    It assumes an even pace. Also returns, for each attempt, how far a stall has put any step off that pace.
    """
    starts, stops = project.trace("start"), project.trace("fault") + project.trace("end")
    record, stalls = Counter(), []
    for start, stop, following in zip(starts, stops, [*starts[1:], stops[-1]], strict=True):
        done = stop["step"] - (stop["event"] == "fault") - start["step"]
        pace, kept = (stop["time"] - start["time"]) / done, following["step"] - start["step"]
        record.update(useful=pace * kept, redone=pace * (done - kept))
        points = curve(project, attempt=int(start["attempt"]))
        stalls.append(max(abs(p.time - start["time"] - pace * (p.step - start["step"])) for p in points))
    idle = ended - began - record.total()
    return {**record, "idle": idle, "spare": 3 * (ended - began)}, stalls


def test_a_drill_shows_three_crashes_and_three_swaps_and_agrees_with_the_trainer(project, browser):
    faults = " ".join(f"--fault abort:{25 * n + 3}:attempt={n}" for n in (1, 2, 3))
    project.write({"train": toy(f"--steps 100 --every 20 --pace 0.03 {faults}", spares=3)})
    project.run()
    project.until_settled()
    assert project.cli("report").stdout == f"{project.dir / 'report.html'}\n"
    summary = project.json("report")

    job = summary["stages"]["train"]["jobs"][0]
    found = {part: amount / 1000 for part, amount in summary["account"]["node_ms"].items()}
    found["idle"] = found["starting"] + found["hung"] + found["saving"]
    record, stalls = trainers_record(project, job["started"], job["ended"])
    assert found["total"] == pytest.approx(sum(record.values()), abs=0.01)
    margin = 0.02 * found["total"]
    assert min(stalls) < margin, "the curves do not go by the trainer's clock"
    for part, amount in record.items():
        assert found[part] == pytest.approx(amount, abs=margin + 2 * sum(stalls)), part
    assert found["redone"] > 0

    browser.open(project.dir / "report.html")
    assert browser.each("#crashes dd, #swaps dd, #rollbacks dd") == ["3", "3", "0"]
    for section in ("timeline", "loss"):
        assert (marks(browser, section, "crash"), marks(browser, section, "swap")) == (3, 3)
    assert len(browser.each("#loss .curve.redone")) == len(browser.each("#hosts pre")) == 3
    assert browser.each("#lineage td b") == ["train.result"]
    assert browser.requests() == [(project.dir / "report.html").as_uri()]


def test_a_running_stage_is_reported_and_its_held_successor_does_not_wait(project):
    project.start({"train": toy(f"--until {project.gate}"), "next": toy(after=["train"])})
    project.until_saved()
    until_steps_take_time(project)
    summary = summarize(project.state())
    working, held = summary["stages"]["train"]["jobs"]
    assert (summary["state"], working["state"], held["state"]) == ("running", "running", "queued")
    assert (held["queued"], held["account"]["node_ms"]["total"]) == (None, 0)
    assert summary["account"]["node_ms"]["redone"] == 0 < summary["account"]["node_ms"]["useful"]
    assert summary["stages"]["next"]["account"]["goodput"] is None
    project.close()
    project.wait(lambda: not project.processes(), "the job to end")


def test_a_launch_has_a_report_though_it_has_no_queue(project):
    command = ("python", "toy.py", "--until", project.gate)
    with ThreadPoolExecutor() as pool:
        launch = pool.submit(project.cli, "launch", "--dir", project.dir, "--", *command)
        try:
            until_steps_take_time(project, LAUNCHED_STAGE)
        finally:
            project.gate.touch()
        launch.result()
    account = project.json("report", "--output", "page.html")["account"]
    assert account["queue_wait_s"] == 0 < account["node_ms"]["useful"]
    assert 'class="curve useful"' in (project.folder / "page.html").read_text()


def test_log_text_stays_text_and_the_page_loads_nothing(staged, browser):
    staged.declare(command=("python", MARKUP), spares=1)
    staged.job(0, 0, left=60)
    evidence = [MARKUP, "\x1b[31mred\x1b[0m \0 \udcff", "x" * 10**6]
    staged.attempt(0, 60, SWAPPED, steady(10, 0, 40), reason=MARKUP, evidence=evidence, blame=[MARKUP])
    staged.record("host", 60, host=MARKUP, verdict="exclude", reason=MARKUP, evidence=evidence)
    staged.record("failed", 60, reason=MARKUP)
    page = staged.page()
    browser.open(page)
    assert browser.each("img, script, #made") == []
    assert browser.each("#hosts th[scope]") == [MARKUP]
    for selector in (".notice", "#incidents pre", "#hosts pre", "#loss .crash title", ".lane .attempt title"):
        assert MARKUP in browser.each(selector)[0], selector
    assert "\nred \ufffd \ufffd\n" in browser.each("#hosts pre")[0]
    assert (browser.requests(), browser.heard("Log.entryAdded")) == ([page.as_uri()], [])
    assert page.stat().st_size < 50_000


def test_a_long_run_is_a_small_page_that_fits_a_phone_in_both_schemes(staged, browser):
    staged.declare("a-stage-with-a-name-" + "long" * 10, nodes=512, spares=10)
    staged.job(0, 3600, left=10**6, kind="done")
    curve = steady(4000, 0, 50_000, pace=10)
    curve[20_001], curve[-1] = (*curve[20_001][:2], 900), (*curve[-1][:2], math.nan)
    staged.attempt(3700, 504_100, DIVERGED, curve, [(404_000, 40_000)])
    staged.record("rollback", 504_100, step=50_000, to_step=40_000, reason="The loss is NaN.", replay=False)
    staged.attempt(504_200, 10**6, FINISHED, steady(505_000, 40_000, 60_000, pace=24), resumed_from=40_000)
    page, backgrounds = staged.page(), set()
    assert page.stat().st_size < 60_000
    for width, scheme in ((1200, "light"), (360, "dark")):
        browser.open(page, width, scheme)
        browser.each("details", "e.open = true")
        assert browser.value("document.documentElement.scrollWidth") == width
        backgrounds.add(browser.value("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert marks(browser, "loss", "rollback") == len(browser.each("#loss .not-finite")) == 1
    assert browser.each("#loss .curve", "e.getBBox().y")[0] < 5, "the spike reaches the top"


def report(staged, *arguments, prelude="pass"):
    program = f"import sys; {prelude}; from campaign.cli.main import main; main()"
    command = [sys.executable, "-c", program, "report", "--dir", staged.run.path, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_without_the_extra_the_page_says_what_to_install_and_json_works(staged):
    staged.declare()
    refused = report(staged, prelude="sys.modules['jinja2'] = None")
    assert (refused.returncode, "pip install jinja2" in refused.stderr) == (1, True)
    summary = json.loads(report(staged, "--json", prelude="sys.modules['jinja2'] = None").stdout)
    assert (summary["state"], summary["account"]["node_ms"]["total"]) == ("stalled", 0)


def test_the_output_may_be_a_new_folder_or_a_pipe_and_a_bad_one_is_refused(staged, tmp_path):
    staged.declare()
    page, pipe = tmp_path / "new" / "page.html", tmp_path / "pipe"
    assert report(staged, "--output", page).stdout == f"{page}\n"
    assert "No job has waited or run yet." in page.read_text()
    refused = report(staged, "--output", page / "inside.html")
    assert (refused.returncode, "cannot write" in refused.stderr) == (2, True)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        report(staged, "--output", pipe)
        assert reader.read().endswith("</html>")
