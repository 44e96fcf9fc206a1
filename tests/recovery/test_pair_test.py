"""Pair tests in real jobs on the local site, with real gloo."""

import sys

import pytest

from campaign.base.errors import BadInput
from campaign.chain.stage_python import command_variables, stage_python
from campaign.spec.load import load_plan
from campaign.spec.stage import Stage
from campaign.supervisor import pair_round
from tests.support.campaigns import toy
from tests.support.spoilt_torch import spoilt_python


def run(project, faults, **keys):
    python = spoilt_python(project.root, **faults)
    project.start({"train": toy(**keys) | {"command": f"{python} toy.py --steps 2"}})
    status = project.until_settled()
    assert status["state"] == "done", project.notes()
    return status, project.state().history


@pytest.mark.slow
@pytest.mark.torch
def test_a_node_whose_product_is_wrong_is_swapped_out_before_training(project):
    status, history = run(project, {"node1": "wrong product"}, nodes=1, spares=1, pair_test=True)
    assert [attempt.hosts for attempt in history.stage("train").attempts] == [("node2",)]
    assert status["excluded"] == ["node1"]
    assert "matrix product was wrong on cpu" in history.host_incidents["node1"][0].reason


def test_a_python_without_torch_excludes_nobody_and_is_warned_of(project):
    faults = {f"node{number}": "no torch" for number in range(1, 5)}
    status, history = run(project, faults, nodes=3, spares=1, pair_test=True)
    assert (status["excluded"], history.host_incidents) == ([], {})
    assert "ModuleNotFoundError" in history.stage("train").generations[1].warnings["pair test"]


@pytest.mark.slow
def test_pairs_that_hang_are_ended_at_the_limit(project):
    status, history = run(project, {"node1": "hang", "node2": "hang"}, nodes=2, pair_test="10s")
    assert status["excluded"] == []
    project.wait(lambda: not project.processes(), "the hung ranks and the job to end")
    assert "did not finish in 10s" in history.stage("train").generations[1].warnings["pair test"]


@pytest.mark.torch
def test_pairs_that_share_a_launch_each_form_their_own_group(tmp_path, monkeypatch):
    from campaign.node import own_program
    from campaign.policy.watchdog import Watchdog
    from campaign.supervisor.agent_pool import AgentPool
    from campaign.supervisor.attempt import AttemptSpec
    from campaign.supervisor.launching import Machine

    monkeypatch.setattr(pair_round, "MOST_PAIR_LAUNCHES", 1)
    stage, hosts = Stage(name="train", command="true"), ("a", "b", "c", "d")
    argv = (
        str(spoilt_python(tmp_path, b="no torch", d="no torch")),
        own_program.__file__,
        "campaign.train.pair_rank",
    )
    env = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    spec = AttemptSpec(
        -1, stage, hosts, argv, env, tmp_path, tmp_path, tmp_path / "next", Watchdog(stage.watchdog)
    )
    agents = AgentPool(Machine.of(hosts, stage.site), tmp_path, 60)
    try:
        assert agents.start_agents(hosts, lambda: False) == []
        good, bad = pair_round.PairRound(spec, agents, 200, False).run(
            [("c", "a"), ("b", "d")], lambda: False
        )
    finally:
        agents.close()
    assert (good.failure, good.wrong, bad.shares_failure) == (None, {}, False)
    assert "ModuleNotFoundError" in bad.failure
    assert len(list(tmp_path.glob("*/hostfile"))) == 1


@pytest.mark.parametrize(("written", "seconds"), [(True, 300), (False, 0), ("off", 0), ("2m", 120)])
def test_the_key_is_a_switch_or_a_time_limit(project, written, seconds):
    project.write({"train": toy(pair_test=written)})
    assert load_plan(project.folder / "demo.yaml").stages["train"].pair_test == seconds


@pytest.mark.parametrize(("written", "said"), [(1, "at least 10s"), ("often", "true, false or a time limit")])
def test_a_limit_that_no_node_could_meet_is_refused(project, written, said):
    project.write({"train": toy(pair_test=written)})
    with pytest.raises(BadInput, match=said):
        load_plan(project.folder / "demo.yaml")


@pytest.mark.parametrize(
    ("command", "python", "variables"),
    [
        ("torchrun train.py", "python", {}),
        ("/env/bin/torchrun train.py", "/env/bin/python", {}),
        ("A=1 B='x y' $ENV/bin/python3.12 train.py C=2", "/env/bin/python3.12", {"A": "1", "B": "x y"}),
        ("PY=/other/python python3 train.py | tee log", "python3", {"PY": "/other/python"}),
        (("/env/bin/python", "-m", "train"), "/env/bin/python", {}),
        ("echo it's", "python", {}),
    ],
)
def test_the_tests_take_the_python_and_variables_of_the_command(command, python, variables):
    stage, env = Stage(name="train", command=command), {"ENV": "/env"}
    assert (stage_python(stage, env), command_variables(stage, env)) == (python, variables)
