"""The Parsl plugin, from scripts as users write them."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.campaigns import toy

HEAD = """
import os, parsl
from parsl.config import Config
from parsl.providers import LocalProvider
from campaign import *

@stage_app(outputs={"result": Metrics})
def train(steps: int = 20, until: str = "/") -> str:
    return f"python toy.py --steps {steps} --until {until}"

@stage_app(outputs={"copy": Metrics, "note": File})
def copy(score: Metrics) -> str:
    both = 'tee "$CAMPAIGN_OUTPUT_NOTE" >"$CAMPAIGN_OUTPUT_COPY"'
    return f'cmp {score.path} "$CAMPAIGN_INPUT_SCORE" && {both} <{score}'

@parsl.python_app
def step_of(score):
    return type(score).__name__, score.read()["step"]
"""


def script(project, body, executor='"demo"'):
    config = f"Config(executors=[CampaignExecutor({executor})], initialize_logging=False)"
    text = f"{HEAD}\nwith parsl.load({config}):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    return subprocess.run([sys.executable, "-c", text], capture_output=True, text=True)


def test_a_driver_does_not_undo_a_stop_that_came_after_it_started(project):
    body = """
        import subprocess, sys
        train(until="/nowhere")
        subprocess.run([sys.executable, "-m", "campaign", "stop", "--now"], capture_output=True)
        print(train(until="/nowhere").exception(), train(stage_name="late").exception())
    """
    assert script(project, body).stdout.count("Stopped by") == 2
    assert project.stage("late")["jobs"] == []


def test_the_dag_finishes_after_its_driver_is_killed_and_the_script_reattaches(project):
    declare = f"second = copy(copy(train(until='{project.gate}')).copy, stage_name='again')\n"
    assert script(project, declare + "os.kill(os.getpid(), 9)").returncode == -9
    project.gate.touch()
    status = project.until_settled()
    assert {name: stage["state"] for name, stage in status["stages"].items()} == dict.fromkeys(
        ("train", "copy", "again"), "done"
    )
    (project.folder / "notes.py").write_text("")
    done = script(project, declare + "print(step_of(second['copy']).result()[0], sorted(second.result()))")
    assert done.stdout == "Metrics ['copy', 'note']\n", done.stderr
    assert project.status()["stages"] == {
        name: stage
        | {"checkpoint": project.stage(name)["checkpoint"] and pytest.approx(stage["checkpoint"], abs=1e6)}
        for name, stage in status["stages"].items()
    }


def test_a_users_provider_a_sweep_and_an_ordinary_apps_result(project):
    body = """
        sweep = [train(steps, stage_name=f"train-{steps}") for steps in (2, 3)]
        sweep.append(train(parsl.python_app(lambda: 4)()))
        print([step_of(each).result()[1] for each in sweep])
    """
    done = script(project, body, '"demo", provider=LocalProvider(worker_init="echo from worker_init")')
    assert done.stdout == "[2, 3, 4]\n", done.stderr
    assert "from worker_init" in project.cli("logs", "train-2").stdout


def test_mistakes_are_refused_and_failures_reach_the_future(project):
    body = """
        def refused(call):
            try:
                call()
            except CampaignError as error:
                print(type(error).__name__, error)

        @stage_app
        def wants_a_model(model: HFCheckpoint):
            return "true"

        first = train(1)
        refused(lambda: train(2))
        refused(lambda: wants_a_model(first))
        refused(lambda: stage_app(nodez=2)(lambda: "true")(stage_name="typo"))
        broken = stage_app(limits={"repeats": 1})(lambda: "python -c 'import nupmy'")(stage_name="broken")
        refused(broken.result)
        refused(train(stage_name="later", after=broken).result)
        first.result()
    """
    done = script(project, body)
    expected = ("stage_name=", "hf-checkpoint", "did you mean nodes", "nupmy", "waits for broken")
    lines = done.stdout.splitlines()
    assert all(words in line for words, line in zip(expected, lines, strict=True)), done.stdout + done.stderr
    assert set(project.state().plans.stages) == {"train", "broken", "later"}
    assert "update=True" in script(project, "train(3)").stderr
    assert script(project, "print(train(3).result().read()['step'])", '"demo", update=True').stdout == "3\n"


def test_a_campaign_file_gives_the_same_futures(project):
    project.write({"first": toy("--steps 7")})
    done = script(project, "print(step_of(copy(load_stages('demo.yaml')['first']).copy).result())")
    assert done.stdout == "('Metrics', 7)\n", done.stderr


def test_read_only_commands_load_neither_parsl_nor_torch(project):
    project.cli("init")
    check = "import sys, atexit; atexit.register(lambda: print({'parsl', 'torch'} & set(sys.modules)))"
    program = f"{check}; import campaign.chain.job; from campaign.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "check", "auroragpt.yaml"], capture_output=True, text=True
    )
    assert done.stdout.endswith("set()\n"), done.stderr
    assert done.returncode == 0
