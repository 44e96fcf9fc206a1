import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from campaign.base.disk import write_record
from campaign.report.goodput import PARTS
from campaign.report.page import words
from campaign.report.page.dag import HEIGHT, WIDTH, dag
from campaign.report.page.thinning import COLUMNS, ThinnedCurve
from tests.report.staged import DIVERGED, EPOCH, FINISHED, SWAPPED, WALLTIME, steady


def node_seconds(summary):
    return {part: amount / 1000 for part, amount in summary["account"]["node_ms"].items() if amount}


def test_a_chain_with_a_swap_and_a_handover(staged):
    staged.declare(nodes=4, spares=1)
    staged.job(0, 100, left=400)
    staged.attempt(105, 245, SWAPPED, steady(115, 0, 70), [(165, 50)])
    staged.attempt(250, 400, WALLTIME, steady(260, 50, 180), [(395, 180)], resumed_from=50)
    staged.job(101, 460, left=500, kind="done")
    staged.attempt(465, 500, FINISHED, steady(475, 180, 200), [(499, 200)], resumed_from=180)
    summary = staged.summary()
    parts = {"useful": 200, "redone": 20.5, "starting": 45, "hung": 59.5, "saving": 15}
    assert node_seconds(summary) == {**{k: 4 * v for k, v in parts.items()}, "spare": 340, "total": 1700}
    assert summary["account"]["queue_wait_s"] == 160
    assert summary["incidents"] == {"crash": 1, "swap": 1, "rollback": 0}


def test_a_killed_job_counts_until_it_was_last_seen_even_if_it_is_rerun(staged):
    staged.declare()
    staged.job(0, 0, left=9000, kind="signalled")
    staged.attempt(0, None, None, steady(10, 0, 70), [(60, 50)])
    write_record(staged.run.progress_file("train"), {"attempt": 1, "time": EPOCH + 81})
    summary = staged.summary()
    assert node_seconds(summary) == {"starting": 10, "useful": 50, "redone": 21, "total": 81}
    assert summary["stages"]["train"]["attempts"][0]["reason"] == "Job 1 ended under it."


def test_a_divergence_is_one_rollback_and_no_crash(staged):
    staged.declare()
    staged.job(0, 0, left=71)
    staged.attempt(0, 71, DIVERGED, [*steady(10, 0, 60), (71, 61, math.nan)], [(30, 20), (50, 40)])
    staged.record("rollback", 71, step=61, to_step=20, reason="The loss is NaN.", replay=False)
    summary = json.loads(json.dumps(staged.summary(), allow_nan=False))
    assert summary["incidents"] == {"crash": 0, "swap": 0, "rollback": 1}
    assert node_seconds(summary) == {"starting": 10, "useful": 20, "redone": 41, "total": 71}
    assert summary["stages"]["train"]["attempts"][0]["curve"]["not_finite"] == [61]


def test_a_removed_stage_keeps_what_it_cost(staged):
    staged.declare()
    staged.job(0, 0, left=60)
    staged.attempt(0, 60, FINISHED)
    staged.state.write_plan({}, removed=["train"])
    assert staged.summary()["stages"]["train"]["state"] == "removed"
    assert node_seconds(staged.summary()) == {"useful": 60, "total": 60}
    assert "removed" in staged.page().read_text()


def test_thinning_a_million_points_keeps_each_spike_and_nan():
    odd = {123_457: 80.0, 500_001: -3.0, 700_003: math.nan, 900_001: math.inf}
    thinned = ThinnedCurve()
    for first in range(0, 1_000_000, 5000):
        steps = list(range(first, first + 5000))
        thinned.take(1, math.inf, steps, [odd.get(step, 2 + step % 7 / 100) for step in steps])
    curve = thinned.of_attempt(1)
    assert len(curve["points"]) <= 2 * COLUMNS + 2
    assert {(0, 2.0), (123_457, 80.0), (500_001, -3.0), (999_999, 2.0)} <= set(curve["points"])
    assert curve["not_finite"] == [700_003, 900_001]


@pytest.mark.parametrize(
    "losses",
    [[0, 0], [3, 3], [1e308, -1e308], [1e-320, 1e308], [5e-324, 1e-323], [1e-200, 1e200], ["nan"], ["", ""]],
)
def test_any_losses_can_be_drawn(staged, losses):
    staged.declare()
    staged.job(0, 0, left=0)
    staged.attempt(0, 0, FINISHED, [(0, step, loss) for step, loss in enumerate(losses)])
    page = staged.page().read_text()
    assert ('class="chart"' in page) == (losses != ["", ""])
    assert "nan" not in page.partition('id="loss"')[2].partition("</section>")[0]


@settings(max_examples=50)
@given(st.lists(st.integers(0, 10**13), min_size=6, max_size=6))
def test_printed_figures_add_up(amounts):
    node_ms = {**dict(zip(PARTS, amounts, strict=True)), "total": sum(amounts)}
    for printed in (words.hours(node_ms, sum(amounts)), words.percentages(node_ms)):
        digits = {part: int("".join(filter(str.isdigit, text))) for part, text in printed.items()}
        assert digits.pop("total") == sum(digits.values())


@settings(max_examples=50)
@given(st.lists(st.sets(st.integers(0, 11), max_size=3), max_size=12))
def test_no_stage_is_drawn_over_another_or_before_its_parent(wanted):
    parents = {f"s{n}": [f"s{p}" for p in named if p < n] for n, named in enumerate(wanted)}
    drawing = dag(parents)
    for name, (x, y) in drawing.boxes.items():
        assert 0 <= y <= drawing.height - HEIGHT
        assert all(drawing.boxes[parent][0] + WIDTH < x for parent in parents[name])
        assert sum(x == other and abs(y - top) < HEIGHT for other, top in drawing.boxes.values()) == 1


def test_a_deep_and_tangled_dag_has_an_edge_for_each_parent():
    parents = {f"s{n}": [f"s{n - 1}"] * bool(n) for n in range(1500)}
    assert len(dag({**parents, "last": list(parents)}).edges) == 1499 + 1500
