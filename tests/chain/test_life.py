"""A chain's life on the local site."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.campaigns import CAMPAIGN, toy
from tests.support.local_runner import round_walltimes_up
from tests.support.toy import expected


def test_a_plain_script_resumes_after_a_crash(project):
    project.write({"train": toy("--fault torn:13")})
    stage = project.run()["stages"]["train"]
    assert project.result() == {"step": 20, "value": expected(20)}
    assert [(row["step"], Path(row["resume"]).name) for row in project.trace("start")] == [
        (0, ""),
        (10, "step-10"),
    ]
    assert [attempt["action"] for attempt in stage["attempts"]] == ["relaunch", "finish"]
    assert [job["state"] for job in stage["jobs"]] == ["ended", "ended"]
    assert (project.dir / "stages/train/set-aside/step-13").is_dir()


def test_jobs_finish_the_dag_with_no_driver_and_a_second_run_submits_nothing(project, monkeypatch):
    round_walltimes_up(project.root, monkeypatch)
    stages = {
        "train": toy(f"--pace 0.05 --until {project.gate}", walltime="5s"),
        "left": toy("--steps 1", inputs={"model": "train"}),
        "right": toy("--steps 1", after="train"),
        "join": toy("--steps 1", inputs={"a": "left.result", "b": "right.result"}),
    }
    project.start(stages, defaults={"limits": {"walltimes": 9, "jobs": 9}})
    project.until_saved(attempt=3)
    project.gate.touch()
    status = project.until_settled()
    assert status["state"] == "done"
    assert project.result()["value"] == expected(project.result()["step"])
    assert len({attempt["job"] for attempt in status["stages"]["train"]["attempts"]}) >= 3
    assert project.trace("start", stage="left")[0]["inputs"] == {
        "CAMPAIGN_INPUT_MODEL": status["stages"]["train"]["outputs"]["result"]
    }
    again = project.run()["stages"]
    assert all(len(again[name]["jobs"]) == len(status["stages"][name]["jobs"]) for name in stages)
    project.wait(lambda: not project.processes(), "every process to leave")


def test_independent_stages_run_side_by_side_each_with_a_successor(project):
    project.start({name: toy(f"--until {project.gate}") for name in ("one", "two")})
    for name in ("one", "two"):
        project.until_saved(name=name)
    assert sorted(job["state"] for job in project.live_jobs()) == ["queued", "queued", "running", "running"]
    project.gate.touch()
    assert project.until_settled()["state"] == "done"


def test_the_command_sees_the_documented_variables(project):
    dump = 'env -0 > "$CAMPAIGN_CHECKPOINTS/env-$RANK"; cp "$CAMPAIGN_HOSTFILE" "$CAMPAIGN_OUTPUT_THE_HOSTS"'
    awkward = "a b, 'c' \"d\" $HOME `id`\nnext"
    keys = {
        "nodes": 2,
        "ranks_per_node": 2,
        "spares": 1,
        "env": {"ODD": awkward},
        "checkpoints": {"every": "5m"},
    }
    project.write({"train": {"command": dump, "outputs": {"the-hosts": "file"}, **keys}})
    stage = project.run()["stages"]["train"]
    text = (project.dir / "stages/train/checkpoints/env-3").read_text()
    env = dict(entry.split("=", 1) for entry in text.split("\0")[:-1])
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CAMPAIGN_HOST", "CAMPAIGN_ATTEMPT")
    assert [env[name] for name in names] == ["3", "4", "1", "2", "node2", "1"]
    assert (env["ODD"], env["CAMPAIGN_RESUME"], env["CAMPAIGN_CHECKPOINT_SECONDS"]) == (awkward, "", "300")
    assert env["CAMPAIGN_JOB"] == stage["jobs"][0]["id"]
    assert 3500 < int(env["CAMPAIGN_DEADLINE"]) - stage["attempts"][0]["started"] <= 3600
    assert Path(stage["outputs"]["the-hosts"]).read_text() == "node1\nnode2\n"


def test_a_function_stage_gets_its_arguments_and_paths(project):
    (project.folder / "work.py").write_text("def double(n, out):\n    out.write_text(str(2 * n))\n")
    project.write({"train": {"function": "work:double", "with": {"n": 21}, "outputs": {"out": "file"}}})
    assert Path(project.run()["stages"]["train"]["outputs"]["out"]).read_text() == "42"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("python -c 'import nupmy'", "No module named 'nupmy'"),
        (["no-such-trainer"], "command not found"),
        ("true", "its output result does not exist"),
        ('echo { > "$CAMPAIGN_OUTPUT_RESULT"', "is not valid JSON"),
    ],
)
def test_a_broken_stage_stops_in_three_attempts_and_blocks_only_its_descendants(project, command, words):
    broken = {"command": command, "outputs": {"result": "metrics"}, "nodes": 2, "spares": 1}
    project.write({"train": broken, "child": toy(after="train"), "other": toy("--steps 1")})
    status = project.run(code=1)
    train = status["stages"]["train"]
    assert (status["state"], status["excluded"]) == ("failed", [])
    assert [stage["state"] for stage in status["stages"].values()].count("done") == 1
    assert status["stages"]["child"]["state"] == "waiting"
    assert words in train["reason"]
    assert [(a["scope"], a["blame"], a["hosts"]) for a in train["attempts"]] == [
        ("software", [], ["node1", "node2"])
    ] * 3
    assert not project.live_jobs()
    assert len(project.run("--repair", code=1)["stages"]["train"]["jobs"]) == len(train["jobs"])


def test_a_stage_that_cannot_save_within_a_walltime_says_so(project, monkeypatch):
    round_walltimes_up(project.root, monkeypatch)
    project.write({"train": toy("--steps 9999 --every 0 --deaf", walltime="3s")})
    stage = project.run(code=1)["stages"]["train"]
    assert "cannot save within one walltime" in stage["reason"]
    assert sum(link.outcome == "started" for link in project.state().slots("train")) == 2


def test_a_job_script_that_fails_is_not_resubmitted_for_ever(project):
    project.write({"train": toy()}, site={"name": "local", "setup": ["echo no such module; exit 3"]})
    stage = project.run(code=1)["stages"]["train"]
    assert "no such module" in stage["reason"]
    # The driver may queue a successor for a job that is about to fail, which then withdraws it.
    assert sum(slot.outcome != "withdrawn" for slot in project.state().slots("train")) == 3
    assert not project.live_jobs()


def test_stop_saves_first_and_run_continues(project):
    project.start(
        {"train": toy(f"--every 0 --until {project.gate}"), "child": toy("--steps 1", after="train")}
    )
    project.wait(lambda: project.stage()["step"], "a first step")
    status = project.json("stop")
    assert status["state"] == "stopped"
    assert not project.live_jobs()
    saved = status["stages"]["train"]["checkpoint"]["step"]
    assert project.run("--repair", code=1)["state"] == "stopped"
    assert not project.live_jobs()
    project.gate.touch()
    assert project.run()["state"] == "done"
    assert [row["step"] for row in project.trace("start", stage="train")] == [0, saved]


def test_stop_ends_a_trainer_that_ignores_it_after_its_next_checkpoint(project):
    project.start({"train": toy(f"--deaf --pace 0.05 --until {project.gate}")})
    project.until_saved()
    before = project.stage()["checkpoint"]["step"]
    assert project.json("stop")["stages"]["train"]["checkpoint"]["step"] > before
    assert not project.live_jobs()


def test_stop_now_ends_one_stage_and_all_that_it_started(project):
    escaping = "setsid sleep 600 & python toy.py --deaf --until /nowhere"
    project.start({"train": {"command": escaping}, "other": toy(f"--until {project.gate}")})
    project.until_saved()
    status = project.json("stop", "train", "--now")
    assert (status["state"], status["stages"]["train"]["state"]) == ("running", "stopped")
    project.gate.touch()
    assert project.until_settled()["state"] == "stopped"
    project.wait(lambda: not project.processes(), "every process to leave")


def test_the_signal_reaches_a_trainer_under_a_shell(project):
    (project.folder / "polite.py").write_text(
        "import os, pathlib, signal, sys\n"
        "saved = pathlib.Path(os.environ['CAMPAIGN_CHECKPOINTS'], 'step-7')\n"
        "def leave(*_): saved.mkdir(); (saved / '.complete').touch(); sys.exit(75)\n"
        "signal.signal(signal.SIGUSR1, leave)\n"
        "print('step: 1')\nsignal.pause()\n"
    )
    project.start({"train": {"command": "cd . && python polite.py; exit $?", "signal": "USR1"}})
    project.wait(lambda: project.stage()["step"], "a first step")
    assert project.json("stop")["stages"]["train"]["checkpoint"]["step"] == 7


def test_four_runs_at_once_start_one_chain(project):
    project.write({"train": toy(f"--until {project.gate}")})
    runs = [subprocess.Popen([*CAMPAIGN, "run", "demo.yaml", "--detach"]) for _ in range(4)]
    assert [run.wait() for run in runs] == [0] * 4
    project.until_saved()
    assert [job["state"] for job in project.stage()["jobs"]] == ["running", "queued"]
    assert project.state().plans.revision == 1


def test_ctrl_c_only_detaches(project):
    project.write({"train": toy(f"--until {project.gate}")})
    run = subprocess.Popen([*CAMPAIGN, "run", "demo.yaml"], stdout=subprocess.PIPE, text=True)
    next(line for line in run.stdout if "train: running" in line)
    run.send_signal(signal.SIGINT)
    assert "Detached" in run.communicate()[0]
    project.gate.touch()
    assert project.until_settled()["state"] == "done"
    assert len(project.trace("start")) == 1


def test_the_successor_takes_over_from_a_killed_job(project):
    project.start({"train": toy(f"--until {project.gate} --pace 0.05")})
    project.until_saved()
    project.wait(lambda: "step: 1 " in project.state().run.log("train", 1).read_text(), "the log")
    project.supervisor().kill()
    project.until_saved(attempt=2)
    project.gate.touch()
    first, second = project.until_settled()["stages"]["train"]["attempts"]
    assert (first["action"], first["blame"]) == ("handover", [])
    assert second["job"] != first["job"]
    assert project.result()["value"] == expected(project.result()["step"])
    log = project.cli("logs", "train").stdout
    assert log.index("Attempt 1 on") < log.index("step: 1 ") < log.index("Attempt 2 on")
    assert "campaign stop" in log


def test_a_chain_that_has_died_is_stalled_until_it_is_repaired(project):
    project.start({"train": toy(f"--until {project.gate}")}, site={"name": "local", "chaining": False})
    project.until_saved()
    assert len(project.live_jobs()) == 1
    project.supervisor().kill()
    project.wait(lambda: project.status()["state"] == "stalled", "the stall to show")
    assert "--repair" in project.cli("status", code=1).stdout
    (project.folder / "demo.yaml").write_text("half: [edited")
    project.gate.touch()
    project.run("--repair")
    assert project.until_settled()["state"] == "done"


def test_errors_are_json_too(project):
    for arguments in (["status"], ["run", "missing.yaml"], ["logs"], ["check", "toy.py"]):
        assert json.loads(project.cli(*arguments, "--json", code=2).stdout)["error"]
    assert not (project.folder / "runs").exists()
