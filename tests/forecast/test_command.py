import pytest

from campaign.cli.main import _run


@pytest.mark.parametrize(("nodes", "hours", "spares"), [(2048, 12.8, 6), (10624, 2.5, 18)])
def test_three_years_a_node(forecast, nodes, hours, spares):
    report = forecast("--nodes", nodes, "--node-mtbf", "3y", "--checkpoint-cost", "5.4s", "--json")
    assert (round(report["mtbf_s"] / 3600, 1), report["spares"]) == (hours, spares)
    assert report["interval_s"] == pytest.approx((2 * 5.4 * report["mtbf_s"]) ** 0.5, rel=0.02)
    assert report["trainer"]["interval_s"] > 4 * report["interval_s"]
    assert report["goodput"] == report["trainers"]["replicas"] > report["trainers"]["own"]
    assert report["goodput"] + sum(report["lost"].values()) == pytest.approx(1)


def test_a_seed_repeats_and_the_text_says_what_it_is(forecast):
    first, again, other = (forecast("--nodes", 512, "--seed", seed) for seed in (1, 1, 2))
    assert first == again
    assert first.splitlines()[1:] != other.splitlines()[1:]
    assert "simulation" in first
    assert "Assumptions" in first


def test_a_file_is_described_by_its_largest_stage(forecast, tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        "site: {name: aurora, account: X}\nstages:\n  small: {command: a}\n"
        "  big: {command: b, nodes: 512, spares: 2, walltime: 12h}\n"
    )
    report = forecast(file, "--work", "small=10m", "--json")
    assert (report["stage"], report["goodput"]) == ("big", report["stages"]["big"]["goodput"])
    assert report["stages"]["small"]["jobs"] == 1
    assert {shape["job"]["queue"] for shape in report["shapes"]} == {"prod"}


def test_the_whole_machine_has_no_room_for_spares(forecast, tmp_path):
    (tmp_path / "site.yaml").write_text("extends: aurora\ndefaults: {exclude_for: forever}\n")
    report = forecast("--nodes", 10624, "--site", tmp_path / "site.yaml", "--json")
    assert report["job"] == {"spares": 0, "walltime_s": 86400, "queue": "prod"}
    assert any("exclude_for" in warning for warning in report["warnings"])


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "absent.yaml",
        "--nodes 0",
        "--nodes 8 --node-mtbf 0",
        "--nodes 8 --node-mtbf soon",
        "--nodes 8 --checkpoint-cost -1s",
        "--nodes 8 --work other=1d",
        "--nodes 8 --trainer best",
        "--nodes 8 --trace absent.csv",
        "--nodes 8 --trace-nodes 4",
        "--nodes 8 --dir absent",
        "--nodes 8 --own-interval 0",
        "--nodes 20000 --site aurora",
    ],
)
def test_bad_input_exits_2(arguments):
    assert _run(["forecast", *arguments.split()])[0] == 2
