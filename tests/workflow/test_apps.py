"""The Parsl plugin, from scripts as users write them."""

import contextlib
import sqlite3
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


def script(project, body, executor='"demo"', more=""):
    config = f"Config(executors=[CampaignExecutor({executor})], initialize_logging=False, {more})"
    text = f"{HEAD}\nwith parsl.load({config}):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    return subprocess.run([sys.executable, "-c", text], capture_output=True, text=True)


def test_monitoring_at_its_defaults_records_stages_and_ordinary_apps(project):
    done = script(project, "print(step_of(train()).result())", more="monitoring=parsl.MonitoringHub()")
    assert done.stdout == "('Metrics', 20)\n", done.stderr
    with contextlib.closing(sqlite3.connect(project.folder / "runinfo" / "monitoring.db")) as database:
        finished = database.execute("select task_id from status where task_status_name = 'exec_done'")
        assert len(set(finished)) == 2


def test_a_driver_does_not_undo_a_stop_that_came_after_it_started(project):
    body = """
        import subprocess, sys
        train(until="/nowhere")
        subprocess.run([sys.executable, "-m", "campaign", "stop", "--now"], capture_output=True)
        print(train(until="/nowhere").exception(), train(stage_name="late").exception())
    """
    assert script(project, body).stdout.count("Stopped by") == 2
    assert project.stage("late")["jobs"] == []


@pytest.mark.slow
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


@pytest.mark.slow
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


FILES = """
import sys
from parsl import File as F

@stage_app(launch="once")
def upper(inputs=(), outputs=()):
    return f"tr a-z A-Z <{inputs[0]} >{outputs[0]}"

@stage_app(launch="once", outputs={"score": Metrics})
def spelt(inputs=(), outputs=()):
    return f'mkdir made; cp {inputs[0]} made/a; echo 7 >"$CAMPAIGN_OUTPUT_SCORE"'

@parsl.bash_app
def shell(command, inputs=(), outputs=()):
    return command.format(*inputs, *outputs)
"""


@pytest.mark.slow
def test_files_pass_from_apps_to_stages_and_back(project):
    body = """
        first = shell("echo hi >{}", outputs=[F("first.txt")])
        second = upper(inputs=first.outputs, outputs=[F("second.txt")])
        third = spelt(inputs=second.outputs, outputs=[F("made")])
        shell("cp {}/a {}", inputs=third.outputs, outputs=[F("last.txt")]).result()
        print(second.result(), third.result().read(), third.score.result().read(), open("last.txt").read())
    """
    done = script(project, FILES + textwrap.dedent(body))
    assert done.stdout == "None 7 7 HI\n\n", done.stderr


@pytest.mark.slow
def test_files_and_streams_need_no_driver(project):
    (project.folder / "in.txt").write_text("hi\n")
    (project.folder / "my.out").write_text("old\n")
    (project.folder / "speak.py").write_text(
        "import os, sys\nprint(open(sys.argv[1]).read() * 50_000, end='')\nos.write(2, b'err\\n')"
    )
    body = """
        first = upper(inputs=[F("in.txt")], outputs=[F("first.txt")])
        speak = stage_app(stage_name="speak", restart="warm")(lambda file: f"python speak.py {file}")
        sized = {"parsl_resource_specification": {"num_nodes": 2}}
        second = speak(first.outputs[0], stdout=F("my.out"), stderr=parsl.AUTO_LOGNAME, **sized)
    """
    declare = FILES + textwrap.dedent(body)
    assert script(project, declare + "os.kill(os.getpid(), 9)").returncode == -9
    assert project.until_settled()["state"] == "done", project.notes()
    assert (project.folder / "first.txt").read_text() == "HI\n"
    (project.folder / "first.txt").unlink()
    show = (
        "first.result(); print(len(open(second.stdout.result()).read()), open(second.stderr).read().split())"
    )
    done = script(project, declare + show)
    assert done.stdout == "300000 ['err', 'err']\n", done.stderr
    assert (project.folder / "first.txt").read_text() == "HI\n"
    assert (project.dir / "stages/speak/logs/job-000001.log").read_text().count("H") >= 100_000


def test_a_missing_file_fails_all_that_follows_and_parsl_does_not_rerun_the_stage(project):
    body = """
        lazy = stage_app(stage_name="lazy", limits={"repeats": 1})(lambda outputs: f"echo {outputs[0]}")
        first = lazy(outputs=[F("never")])
        joined = parsl.join_app(lambda: upper(inputs=first.outputs, outputs=[F("next")]))()
        for future in (first, shell("true", inputs=first.outputs), joined):
            print(type(future.exception()).__name__, "does not exist" in str(future.exception()))
    """
    done = script(project, FILES + textwrap.dedent(body), more="retries=2")
    assert done.stdout == "StageFailed True\nDependencyError False\nJoinError False\n", done.stderr
    assert len(project.stage("lazy")["attempts"]) == 1


@pytest.mark.slow
def test_a_cached_app_runs_again_only_for_other_contents(project):
    body = """
        @parsl.python_app(cache=True)
        def read(score):
            print("ran")
            return score

        print(read(parsl.join_app(lambda: train(STEPS))()).result().read()["step"])
    """
    more = "memoizer=parsl.dataflow.memoization.BasicMemoizer(checkpoint_mode='task_exit')"
    for steps, expected in (("1", "ran\n1\n"), ("1", "1\n"), ("2", "ran\n2\n")):
        if steps == "2":  # the same path will hold another result
            project.wait(
                lambda: all(job["state"] == "ended" for job in project.status()["stages"]["train"]["jobs"]),
                "the jobs' end",
            )
            project.dir.rename(project.root / "old")
        done = script(project, body.replace("STEPS", steps), more=more)
        assert done.stdout == expected, done.stderr


@pytest.mark.slow
def test_a_finished_stage_that_was_declared_without_the_keywords_is_not_rerun(project):
    first = 'stage_app(stage_name="s")(lambda: "echo 1 >made.txt")().result()'
    assert script(project, first).returncode == 0
    body = """
        app = stage_app(stage_name="s")(lambda outputs, stdout: f"echo 1 >{outputs[0]}")
        app(outputs=[parsl.File("made.txt")], stdout="my.out").result()
    """
    for executor in ('"demo", update=True', '"demo"'):
        done = script(project, body, executor)
        assert done.returncode == 0, done.stderr
        assert "Not applied" in done.stderr
    assert project.state().plans.stages["s"].generation == 1


@pytest.mark.slow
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
