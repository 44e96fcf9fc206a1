import pytest

from campaign.policy.interval import COVERED_SHARE
from tests.report.staged import SWAPPED, WALLTIME, Staged, steady


@pytest.fixture
def file(tmp_path):
    """Beside a run with steps of 2 s, restarts of 40 s, and a script that saves every 100 steps."""
    (path := tmp_path / "c.yaml").write_text(
        "name: c\nstages:\n  train: {command: python train.py, nodes: 2}\n"
    )
    run = Staged(tmp_path / "runs" / "c")
    run.declare(nodes=2, adapter="auto")
    run.job(submitted=0, started=500, left=2000)
    run.attempt(507, 1100, SWAPPED, steady(547, 0, 250, 2), [(747, 100), (947, 200)], save_cost=0.5)
    curve = steady(1140, 200, 450, 2)
    run.attempt(1110, 1700, WALLTIME, curve, [(1340, 300), (1540, 400)], resumed_from=200, save_cost=0.5)
    return path


def test_the_run_beside_the_file_gives_the_costs_and_the_trainer(forecast, file):
    report = forecast(file, "--json")
    costs = {"step": 2, "restart": 40, "save": 0.5, "own_interval": 199.5, "queue_wait": 500, "job_start": 7}
    assert report["measured"] == pytest.approx(costs)
    assert (report["trainer"]["kind"], report["trainer"]["interval_s"]) == ("own", 199.5)
    assert "A restart takes 40s (measured), and a new job 7s (measured) more." in report["assumptions"]
    assert forecast("--dir", file.parent / "runs" / "c", "--json")["measured"] == report["measured"]


def test_a_flag_overrules_what_was_measured(forecast, file):
    slower = forecast(file, "--restart-cost", "10m", "--json")
    assert "restart" not in slower["measured"]
    assert slower["goodput"] < forecast(file, "--json")["goodput"] - 0.1


def test_a_run_of_something_else_is_not_used(forecast, file):
    assert not forecast(file, "--set", "train.command=python big.py", "--json")["measured"]
    assert not forecast(file, "--set", "site=slurm", "--json")["measured"]


def test_it_says_when_the_costs_are_of_another_size(forecast, file):
    assert "measured on 2 nodes" in forecast(file, "--nodes", 8, "--json")["assumptions"][-1]


def test_failure_saves_give_their_time_and_refine_their_share(forecast, tmp_path):
    run = Staged(tmp_path / "run")
    run.declare(nodes=2)
    run.job(submitted=0, started=0, left=900)
    run.attempt(0, 300, SWAPPED, steady(10, 0, 200), failure_save_seconds=25, failure_save_step=200)
    run.attempt(300, None, None, steady(310, 200, 400), resumed_from=200)
    can = ["save", "save-on-failure"]
    run.record("training-began", 310, attempt=2, trainer="campaign.train", can=can, first_step=201)
    report = forecast("--dir", tmp_path / "run", "--json")
    assert report["trainer"].items() >= {"kind": "replicas", "source": "as it said in the run"}.items()
    assert report["measured"]["failure_save"] == 25
    assert COVERED_SHARE < report["measured"]["covered"] < 1
