"""The process and node loops against real faults, on virtual nodes."""

import signal

import pytest

from tests.support.campaigns import toy
from tests.support.toy import expected

SLOW = "--steps 40 --pace 0.05"


def held_at(step, attempts):
    """Keeps the ranks of the first attempts from going past a step, however late they are ended."""
    return " ".join(f"--fault hang:{step}:attempt={number + 1}" for number in range(attempts))


def story(stage):
    return [(attempt["hosts"], attempt["blame"], attempt["action"]) for attempt in stage["attempts"]]


@pytest.mark.slow
@pytest.mark.torch
def test_a_killed_rank_is_blamed_and_not_its_victims(project):
    project.write({"train": toy("--gloo --fault kill:12:rank=1", nodes=3, spares=1)})
    status = project.run()
    assert story(status["stages"]["train"]) == [
        (["node1", "node2", "node3"], ["node2"], "swap"),
        (["node1", "node3", "node4"], [], "finish"),
    ]
    assert status["excluded"] == []
    assert project.result()["value"] == expected(20)
    assert "SIGKILL" in project.json("hosts")["hosts"]["node2"]["incidents"][0]["reason"]


@pytest.mark.slow
@pytest.mark.torch
def test_a_rank_that_wedges_while_it_prints_is_named_with_its_stack(project):
    project.write(
        {"train": toy(f"--gloo {SLOW} --fault hang:30:rank=1", nodes=2, spares=1, watchdog={"step": "6s"})}
    )
    assert story(project.run()["stages"]["train"])[0] == (["node1", "node2"], ["node2"], "swap")
    assert "in strike" in project.json("explain", "train")["evidence"][0]
    assert "most recent call first" in project.cli("logs", "train").stdout
    assert project.result()["value"] == expected(40)


@pytest.mark.slow
def test_a_drill_aborts_hangs_and_freezes_a_new_host_each_time(project):
    drill = [{"step": 6, "fault": "abort"}, {"step": 16, "fault": "hang"}, {"step": 26, "fault": "freeze"}]
    keys = {"spares": 3, "drill": drill, "watchdog": {"step": "6s", "node": "3s"}}
    project.write({"train": toy(f"--steps 60 --pace 0.05 {held_at(59, attempts=3)}", **keys)})
    status = project.run()
    assert [(hosts, action) for hosts, _, action in story(status["stages"]["train"])] == [
        (["node1"], "swap"),
        (["node2"], "swap"),
        (["node3"], "swap"),
        (["node4"], "finish"),
    ]
    assert status["excluded"] == ["node3"]
    reasons = [attempt["reason"] for attempt in status["stages"]["train"]["attempts"]]
    assert [reason.endswith(" This was a drill.") for reason in reasons] == [True, True, True, False]
    assert project.result()["value"] == expected(60)
    project.wait(lambda: not project.processes(), "every process to leave")


@pytest.mark.slow
def test_a_crash_that_names_nobody_is_found_by_elimination(project):
    fault = f"--steps 5 --fault exit:1:host=node2:attempt=any {held_at(1, attempts=3)}"
    project.write({"train": toy(fault, nodes=3, spares=1)})
    status = project.run()
    assert story(status["stages"]["train"]) == [
        (["node1", "node2", "node3"], [], "relaunch"),
        (["node1", "node2", "node3"], [], "swap"),
        (["node2", "node3", "node4"], [], "swap"),
        (["node1", "node3", "node4"], [], "finish"),
    ]
    assert list(project.json("hosts")["hosts"]) == ["node2"]
    assert status["excluded"] == []


@pytest.mark.slow
def test_a_hardware_message_excludes_its_host_for_later_jobs_and_stages(project):
    ecc = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    faulty = f'if [ $CAMPAIGN_HOST = node2 ]; then echo "{ecc}" >&2; exit 1; fi; python toy.py --pace 0.05'
    project.write(
        {"train": toy(nodes=2) | {"command": faulty}, "next": toy("--steps 1", nodes=2, after="train")}
    )
    status = project.run()
    assert story(status["stages"]["train"]) == [
        (["node1", "node2"], ["node2"], "handover"),
        (["node1", "node3"], [], "finish"),
    ]
    assert status["stages"]["next"]["attempts"][0]["hosts"] == ["node1", "node3"]
    assert ecc in project.cli("hosts").stdout
    assert project.json("hosts", "exclude", "NODE[7-8].example.org", "--for", "1h")["excluded"] == [
        "node2",
        "node7",
        "node8",
    ]
    assert project.json("hosts", "clear", "node2", "node7")["excluded"] == ["node8"]


@pytest.mark.slow
def test_with_min_nodes_it_goes_on_without_a_host_that_fails_its_probe(project):
    probe = "[ $CAMPAIGN_HOST != node2 ] || { echo scratch is not mounted; exit 1; }"
    project.write({"train": toy("--steps 1", nodes=3, min_nodes=2, probe=probe)})
    status = project.run()
    assert story(status["stages"]["train"]) == [(["node1", "node3"], [], "finish")]
    assert status["excluded"] == ["node2"]
    assert "scratch is not mounted" in project.cli("hosts").stdout


@pytest.mark.slow
def test_a_probe_that_has_never_passed_stops_its_stage_and_excludes_nobody(project):
    stages = {"typo": toy(probe="no-such-probe"), "list": toy(probe=["no-such-probe"])}
    project.write(stages | {"wrong": toy(nodes=2, probe="test -d /nowhere")})
    status = project.run(code=1)
    assert status["excluded"] == []
    assert "no-such-probe: command not found" in status["stages"]["typo"]["reason"]
    for stage in status["stages"].values():
        assert stage["reason"].startswith("The `probe` passes on no node")


def test_exit_0_is_trusted_from_a_trainer_and_not_from_a_wrapper(project):
    scripts = {
        "handles": "import traceback\ntry:\n    1 / 0\nexcept Exception:\n    traceback.print_exc()",
        "crashes": "1 / 0",
        "wraps": "import subprocess, sys\nsubprocess.run([sys.executable, 'crashes.py'])",
    }
    for name, script in scripts.items():
        (project.folder / f"{name}.py").write_text(script)
    commands = {"own": "python handles.py", "shell": "python crashes.py; true", "python": "python wraps.py"}
    project.write({name: {"command": line, "limits": {"repeats": 1}} for name, line in commands.items()})
    states = {name: stage["state"] for name, stage in project.run(code=1)["stages"].items()}
    assert states == {"own": "done", "shell": "failed", "python": "failed"}


def test_an_old_handled_error_does_not_hide_a_killed_rank(project):
    old = "printf 'Traceback (most recent call last):\\ntorch.OutOfMemoryError: CUDA out of memory.\\n' >&2"
    command = f"""
logged() {{ until [ $(cat $CAMPAIGN_DIR/stages/train/logs/* | grep -c "$1") -ge $2 ]; do sleep 0.05; done; }}
if [ $CAMPAIGN_ATTEMPT = 1 ]; then
    {old}
    logged ^torch.OutOfMemoryError 2
    [ $RANK = 0 ] || logged ^step: 17
fi
exec python toy.py --pace 0.05 --steps 40 --fault kill:1:rank=1
"""
    project.write({"train": toy(nodes=2, spares=1) | {"command": command}})
    assert story(project.run()["stages"]["train"])[0] == (["node1", "node2"], ["node2"], "swap")


def test_stop_lets_a_save_finish_that_still_grows_after_the_grace(project):
    (project.folder / "slow.sh").write_text(
        "echo step=7 loss=1; until [ -e $CAMPAIGN_STOP_FILE ]; do sleep 0.1; done\n"
        "cd $CAMPAIGN_CHECKPOINTS; mkdir step-7.tmp\n"
        "for part in $(seq 16); do echo $part >> step-7.tmp/weights; sleep 0.25; done\n"
        "touch step-7.tmp/.complete; mv step-7.tmp step-7; exit 75\n"
    )
    project.start({"train": {"command": "bash slow.sh", "grace": "2s"}})
    project.wait(lambda: project.stage()["step"], "the script to run")
    assert project.json("stop")["stages"]["train"]["checkpoint"]["step"] == 7


@pytest.mark.slow
def test_a_stalled_supervisor_blames_nobody_and_kills_nothing(project):
    project.start(
        {"train": toy(f"--pace 0.1 --until {project.gate}", nodes=2, watchdog={"step": "5s", "node": "3s"})}
    )
    project.until_saved()
    supervisor, saves = project.supervisor(), project.dir / "stages/train/checkpoints"
    supervisor.send_signal(signal.SIGSTOP)
    try:
        before = len(list(saves.iterdir()))
        project.wait(lambda: len(list(saves.iterdir())) > before + 14, "longer than either limit")
    finally:
        supervisor.send_signal(signal.SIGCONT)
    project.gate.touch()
    assert story(project.until_settled()["stages"]["train"]) == [(["node1", "node2"], [], "finish")]


def agents(project, host):
    return [
        p for p in project.processes() if p.info["cmdline"][4:5] + p.info["cmdline"][-1:] == ["agent", host]
    ]


def test_an_agent_that_dies_is_replaced_and_the_attempt_goes_on(project):
    project.start({"train": toy(f"--pace 0.05 --until {project.gate}", nodes=2)})
    project.until_saved()
    (first,) = agents(project, "node2")
    first.kill()
    project.wait(lambda: [p for p in agents(project, "node2") if p.pid != first.pid], "another agent")
    project.gate.touch()
    assert story(project.until_settled()["stages"]["train"]) == [(["node1", "node2"], [], "finish")]
    assert "The agent on node2 is gone" in project.notes()


def test_a_rank_whose_agent_has_died_is_still_seen_to_fail(project):
    project.start({"train": toy(f"--pace 0.05 --until {project.gate}", nodes=2)})
    project.until_saved()
    agents(project, "node2")[0].kill()
    rank = project.wait(lambda: project.trace("start", rank=1), "rank 1")[0]["pid"]
    next(p for p in project.processes() if p.pid == rank).kill()
    project.until_saved(attempt=2)
    assert story(project.stage())[0] == (["node1", "node2"], ["node2"], "relaunch")


@pytest.mark.slow
@pytest.mark.torch
def test_torchrun_needs_no_options_under_launch_nodes(project):
    project.write({"train": toy(nodes=2, launch="nodes") | {"command": "torchrun toy.py --gloo"}})
    project.run()
    assert sorted((row["rank"], row["host"]) for row in project.trace("end")) == [(0, "node1"), (1, "node2")]
