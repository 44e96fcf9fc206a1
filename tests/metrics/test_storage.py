"""Metrics are written, read back by the column, and told apart from those of lost steps."""

import builtins
import errno
import json
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from campaign.base.errors import CampaignError
from campaign.chain.stage_run import StageRun
from campaign.job.metric_monitor import MetricMonitor
from campaign.journal import columns, curves, metrics
from campaign.journal.columns import AttemptSeries
from campaign.journal.curves import read_curve
from campaign.journal.kept_metrics import last_kept_values
from campaign.journal.metrics import MetricWriter
from campaign.journal.state import State
from campaign.node.trainer.metrics import LONGEST_NAME, MOST_NAMES, numbers_in
from campaign.report.page.thinning import ThinnedCurve
from campaign.report.stage_metrics import MOST_CURVES
from campaign.report.warnings import campaign_warnings
from tests.report.staged import DIVERGED, FINISHED, SWAPPED, Staged, steady


@pytest.fixture
def staged(tmp_path):
    return Staged(tmp_path / "run")


def read(folder):
    found = {}
    for series in AttemptSeries(folder / "curve", folder / "metrics", 0).read():
        found.setdefault(series.name, []).extend(zip(series.steps, series.values, strict=True))
    return {name: sorted(rows, key=lambda row: row[0]) for name, rows in found.items()}


def store(staged, rows):
    """For the attempt that was staged last."""
    writer = MetricWriter(
        staged.run.metrics(staged.name, len(staged.state.history.stage(staged.name).attempts))
    )
    for step, values in rows:
        writer.add(step, values)
    writer.flush(is_last=True)


def figures(page, section):
    html = page.read_text().partition(f'<section id="{section}">')[2].partition("</section>")[0]
    return re.findall(r'<figure data-metric="([^"]*)">(.*?)</figure>', html, re.DOTALL)


NAMES = st.text(st.characters(), max_size=4) | st.sampled_from(["# format 9", "a,b\n", "\ud800", "time,"])


@settings(max_examples=60)
@given(st.lists(st.dictionaries(NAMES, st.floats(), max_size=3), max_size=12), st.integers(1, 200))
def test_any_names_and_values_come_back_whatever_the_blocks(tmp_path_factory, rows, block):
    folder, expected = tmp_path_factory.mktemp("stored"), {}
    writer = MetricWriter(folder / "metrics")
    for step, values in enumerate(rows):
        writer.add(step, values)
        for name, value in values.items():
            expected.setdefault(name, []).append((step, pytest.approx(value, rel=1e-8, nan_ok=True)))
    writer.flush()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "_BLOCK_BYTES", block)
        assert read(folder) == expected


@settings(max_examples=100)
@given(st.lists(st.sampled_from(["5,{},2.5,0.5", "5,{},3,", "5,{},,", "5,{}", "5,{},1,1,1", "\0\0", ""])))
def test_a_torn_curve_reads_the_same_by_column_as_by_row(tmp_path_factory, lines):
    folder = tmp_path_factory.mktemp("torn")
    rows = "".join(line.format(step) + "\n" for step, line in enumerate(lines))
    (folder / "curve").write_text(f"# format 1\ntime,step,loss,grad_norm\n{rows}5,99,1.2,3")
    expected = [(point.step, point.loss) for point in read_curve(folder / "curve") if point.loss is not None]
    assert read(folder).get("loss", []) == expected


def test_a_write_that_fails_halfway_is_made_good(tmp_path, monkeypatch):
    def full_disk(*arguments):
        with builtins.open(*arguments) as file:
            file.write(b"# format 1\n# lay")
        raise OSError(errno.ENOSPC, "full")

    writer = MetricWriter(tmp_path / "metrics")
    writer.add(1, {"a": 0.125})
    with monkeypatch.context() as patch:
        patch.setattr(metrics, "open", full_disk, raising=False)
        with pytest.raises(OSError, match="full"):
            writer.flush()
    writer.add(2, {"a": 0.25})
    writer.flush()
    assert read(tmp_path) == {"a": [(1, 0.125), (2, 0.25)]}


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "metrics").write_text("# format 2\n")
    with pytest.raises(CampaignError, match="has format 2"):
        read(tmp_path)


def test_a_flood_keeps_a_row_a_second_and_each_nan_rare_metric_and_last_value(
    tmp_path, fake_clock, monkeypatch
):
    monkeypatch.setattr(metrics, "UNTHINNED_ROWS", 3)
    writer = MetricWriter(tmp_path / "metrics")
    for step in range(1, 21):
        fake_clock.sleep(0.125)
        writer.add(step, {"a": math.nan if step == 5 else step})
        writer.add(step, {"rare": 1} if step in (6, 7) else {})
    writer.flush(is_last=True)
    steps = {name: [step for step, _ in rows] for name, rows in read(tmp_path).items()}
    assert steps == {"a": [1, 2, 3, 5, 13, 20], "rare": [6, 7]}


def test_a_flood_keeps_the_last_loss(tmp_path, fake_clock, monkeypatch):
    monkeypatch.setattr(curves, "UNTHINNED_ROWS", 1)
    writer = curves.CurveWriter(tmp_path / "curve")
    for step, loss in ((1, 3.0), (2, 2.0), (3, 1.0), (3, None)):
        writer.add(step, loss, None)
    writer.flush(is_last=True)
    assert read(tmp_path) == {"loss": [(1, 3), (3, 1)]}


def test_rows_that_an_outage_costs_are_told_of_once_and_the_last_is_kept(staged, monkeypatch, caplog):
    monkeypatch.setattr(metrics, "_MOST_UNWRITTEN", 100)
    staged.declare()
    staged.job(0, 0)
    staged.attempt(0, 9, FINISHED, steady(0, 0, 9))
    run = StageRun(staged.state, staged.declared)
    monitor = MetricMonitor(run, 1, None)
    for step in range(1, 10):
        monitor.take(step, {"a": step})
    monitor.take(9, {"final": 1})
    monitor.flush(is_last=False)
    monitor.flush(is_last=True)
    assert caplog.text.count("Metrics between steps 5 and 9 are missing") == 1
    assert "steps 5 and 9" in "".join(campaign_warnings(run.state))
    last = last_kept_values(staged.run, staged.declared, run.state.history)
    assert (last["a"], last["final"]) == (9, 1)


def test_an_attempt_that_only_exports_leaves_the_earlier_metrics_kept(staged):
    staged.declare()
    staged.job(0, 0)
    staged.attempt(0, 30, SWAPPED, steady(0, 0, 20))
    store(staged, [(20, {"val_loss": 2})])
    staged.attempt(30, 40, FINISHED)
    assert last_kept_values(staged.run, staged.declared, State(staged.run).history)["val_loss"] == 2


def test_only_numbers_are_taken():
    import numpy as np

    logged = {"a": 1, 7: np.float32(0.5), "text": "1", "none": None, "list": [1], "huge": 10**400}
    logged |= {"complex": np.array(1j), "many": np.ones(2), "one": np.ones(1), "in": {"ner": 2, "no": b""}}
    assert numbers_in(logged) == {"a": 1, "7": 0.5, "one": 1, "in/ner": 2}
    long = numbers_in({"x" * 10**6 + end: 1 for end in "ab"})
    assert [len(name) <= LONGEST_NAME for name in long] == [True, True]


def test_lost_steps_are_never_the_last_value_nor_mixed_into_the_kept_curve(staged):
    staged.declare()
    staged.job(0, 0, left=9000, kind="done")
    staged.attempt(0, 3000, DIVERGED, steady(10, 0, 2900), [(1100, 1001)])
    store(staged, ((step, {"reward": 1 if step <= 1001 else -50, "gone": step}) for step in range(1, 2901)))
    staged.record("rollback", 3000, step=2900, to_step=1001, reason="The loss is NaN.", replay=False)
    state = State(staged.run)
    assert last_kept_values(state.run, staged.declared, state.history)["reward"] == 1
    staged.attempt(3000, 3001, SWAPPED, resumed_from=1001)
    staged.attempt(3010, 9000, FINISHED, steady(3020, 1001, 2000), resumed_from=1001)
    store(staged, ((step, {"reward": 2}) for step in range(1002, 2001)))
    state = State(staged.run)
    last = last_kept_values(state.run, staged.declared, state.history)
    assert (last["reward"], last["gone"]) == (2, 1001)
    stage = staged.summary()["stages"]["train"]
    assert stage["metrics"]["gone"] == {"step": 1001, "last": 1001}
    assert {(1001, 1), (1002, -50)} < set(stage["attempts"][0]["metrics"]["reward"]["points"])
    (first, drawn), (second, _), *_ = figures(staged.page(), "loss")
    assert (first, second) == ("reward", "loss")
    assert re.findall(r'class="curve (\w+)"', drawn) == ["useful", "redone", "useful"]


@settings(max_examples=50)
@given(st.lists(st.lists(st.tuples(st.integers(-9, 3000), st.floats(-9, 9)), min_size=1), min_size=1))
def test_thinning_keeps_the_extremes_on_either_side_of_the_limit(blocks):
    thinned = ThinnedCurve(columns=4)
    for block in blocks:
        thinned.take(1, 100, *map(list, zip(*block, strict=True)))
    points, readings = thinned.of_attempt(1)["points"], [each for block in blocks for each in block]
    assert set(points) <= set(readings)
    assert len(points) <= 2 * 5 + 4
    for is_lost in (False, True):
        drawn, logged = ([v for step, v in each if (step > 100) == is_lost] for each in (points, readings))
        assert [end(drawn, default=None) for end in (min, max)] == [
            end(logged, default=None) for end in (min, max)
        ]


def test_thousands_of_odd_names_make_a_safe_page_that_still_leads_with_the_reward(staged):
    odd = {'"><script>alert(1)</script>': math.inf, "\ud800\n": 1e308, "": math.nan, "{{ 7 * 7 }}": -1e308}
    many = {f"layer {n}": n for n in range(5000)}
    staged.declare()
    staged.job(0, 0, left=9, kind="done")
    staged.attempt(0, 9, FINISHED, steady(0, 0, 3))
    store(staged, ((step, odd | many | {"reward": step}) for step in (1, 2, 3)))
    stage = json.loads(json.dumps(staged.summary(), allow_nan=False))["stages"]["train"]
    assert len(stage["metrics"]) == MOST_NAMES + 2
    drawn = figures(page := staged.page(), "loss")
    assert (drawn[0][0], len(drawn)) == ("reward", MOST_CURVES + 1)
    assert "<script" not in page.read_text()


def test_variants_and_branches_share_axes_without_their_lost_steps(staged):
    for name, like, level in (
        ("a@lr-1", (), 1),
        ("a@lr-2", (), 2),
        ("b", ("a@lr-1",), 3),
        ("c@100", (), 4),
        ("c@200", (), 4),
    ):
        staged.declare(name, like=like)
        staged.job(0, 0, left=90, kind="done")
        staged.attempt(0, 30, SWAPPED, steady(0, 0, 20), [(10, 10)])
        store(staged, [(10, {"validation_loss": level}), (20, {"validation_loss": 9000})])
        staged.attempt(30, 90, FINISHED, steady(30, 10, 20), resumed_from=10)
        store(staged, [(20, {"validation_loss": level})])
    charts = figures(staged.page(), "compared")
    assert [metric for metric, _ in charts] == ["loss", "validation_loss"]
    lines = re.findall(r'd="M0,([\d.]+) 100,([\d.]+)h0"><title>(.*?)<', charts[1][1])
    assert [(name, round(float(left)), round(float(right))) for left, right, name in lines] == [
        ("a@lr-1", 96, 96),
        ("a@lr-2", 50, 50),
        ("b", 4, 4),
    ]


def test_a_sweep_is_one_box_with_the_edges_of_its_variants(staged):
    staged.declare("base")
    staged.declare("tune@lr-1", after=["base"])
    staged.declare("tune", command=None, sweep=True, after=["tune@lr-1"])
    staged.declare("grpo", after=["tune@lr-1"])
    page = staged.page().read_text()
    assert (page.count('<g class="box'), page.count('class="edge"')) == (3, 2)
