"""The trainer protocol end to end, through a framework that another package brings."""

import json
import re
import shutil
from pathlib import Path

import pytest

SCRIPT = """
import json, os, signal, time
from pathlib import Path
from toyframe import Loop

attempt = int(os.environ["CAMPAIGN_ATTEMPT"])
def at(step, action, when=1):
    return lambda now: action() if (now, attempt) == (step, when) else None
def die():
    os.kill(os.getpid(), signal.SIGKILL)
def newest(loop):
    return next(map(str, loop.own_saves()[-1:]), None)
{body}
Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps({{"weight": loop.weight}}))
"""


@pytest.fixture
def adapted(project, monkeypatch):
    site = shutil.copytree(Path(__file__).with_name("toyframe"), project.root / "site")
    (info := site / "toyframe-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toyframe\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[campaign.frameworks]\ntoy = toyframe_plugin:FRAMEWORK\n")
    project.use({"PYTHONPATH": str(site)})

    def stage(body, script="train.py", **keys):
        (project.folder / script).write_text(SCRIPT.format(body=body))
        notify = {"command": f"cat >> {project.root}/told"}
        return {"command": f"python {script}", "outputs": {"result": "metrics"}, "notify": notify, **keys}

    return stage


def finish(project, **stages):
    project.write(stages)
    return project.run()


def steps(project, **wanted):
    return [row["step"] for row in project.trace("step", **wanted)]


def told(project, event):
    messages = map(json.loads, (project.root / "told").read_text().splitlines())
    # The hooks run side by side, so they may write in any order.
    return sorted((each for each in messages if each["event"] == event), key=lambda each: each["time"])


def whole(total):
    return {"weight": total * (total + 1) / 2}


@pytest.mark.slow
def test_a_silent_script_is_followed_stopped_and_resumed_without_repeating_a_step(project, adapted):
    body = f"""
print("step 900/1000 loss 3")
loop = Loop(10**6)
loop.on_step = lambda step: os.path.exists({str(project.gate)!r}) and setattr(loop, "total", step)
try:
    loop.fit()
except SystemExit:
    pass  # and exports all the same
"""
    project.start({"train": adapted(body)})
    project.wait(lambda: project.stage()["metrics"] and project.stage()["step"], "metrics and a step")
    stage = project.stage()
    assert (stage["source"], stage["total_steps"], list(stage["metrics"])) == ("toy", 10**6, ["weight"])
    assert 0 < stage["step"] < 900
    project.cli("stop")
    stage = project.until_settled()["stages"]["train"]
    assert (stage["state"], stage["outputs"]) == ("stopped", {})
    assert stage["checkpoint"]["step"] == steps(project)[-1]
    project.gate.touch()
    project.run()
    assert steps(project) == list(range(1, stage["checkpoint"]["step"] + 2))
    assert project.result() == whole(steps(project)[-1])


@pytest.mark.slow
def test_the_scripts_own_saves_are_resumed_from_and_stay_as_it_meant_them(project, adapted):
    body = "loop = Loop(60, save_every=10, keep=2, on_step=at(35, die)); loop.fit()"
    finish(project, train=adapted(body, checkpoints={"every": "0.2s"}))
    assert project.result() == whole(60)
    assert 30 <= project.stage()["attempts"][1]["resumed_from"] <= 35
    (out,) = project.dir.glob("**/out")
    assert sorted(path.name for path in out.iterdir()) == ["toy-50", "toy-60"]
    assert project.status()["warnings"] == []
    project.cli("artifacts", "verify")
    links = [path for path in (project.dir / "stages/train/checkpoints").iterdir() if path.is_symlink()]
    assert {"toy-50", "toy-60"} <= {link.name for link in links} <= {"toy-40", "toy-50", "toy-60"}
    assert not any(link.readlink().is_absolute() for link in links)  # so the project can be moved


def test_a_torn_save_is_taken_out_of_the_way_of_a_script_that_resumes_by_itself(project, adapted):
    body = """
loop = Loop(30, save_every=10)
write = loop.write
def torn(path):
    if (loop.step, attempt) == (20, 1):
        os.makedirs(path), Path(path, "state.json").write_text("[2"), die()
    write(path)
loop.write = torn
loop.fit(newest(loop))
"""
    finish(project, train=adapted(body))
    assert [attempt["resumed_from"] for attempt in project.stage()["attempts"]] == [None, 10]
    assert project.result() == whole(30)
    assert [path.read_text() for path in project.dir.glob("**/.set-aside-out/toy-20/state.json")] == ["[2"]


@pytest.mark.slow
def test_a_checkpoint_that_the_script_names_is_not_overruled_and_the_user_is_told(project, adapted):
    body = (
        "loop = Loop(30, save_every=10, on_step=at(25, die)); loop.fit(attempt > 1 and 'out/toy-10' or None)"
    )
    status = finish(project, train=adapted(body))
    assert steps(project)[25] == 11
    warning = "Attempt 2 did not resume from the checkpoint of step 20, but from step 10."
    assert status["warnings"] == [f"train: {warning}"]
    assert [message["reason"] for message in told(project, "warning")] == [warning]


@pytest.mark.slow
def test_a_batch_that_poisons_the_weights_twice_is_skipped_told_of_and_recorded(project, adapted):
    finish(project, train=adapted("loop = Loop(60, save_every=10, bad_batch=24); loop.fit(newest(loop))"))
    assert project.result() == {"weight": whole(60)["weight"] - 24}
    assert [message.get("skip") for message in told(project, "rollback")] == [None, [24, 24]]
    assert "steps 24 to 24 are skipped" in told(project, "rollback")[1]["text"]
    manifest = project.json("artifacts", "lineage", "train.result")
    assert '"skip": [24, 24]' in json.dumps(manifest)


@pytest.mark.slow
def test_the_last_good_save_outlasts_a_retention_that_keeps_only_poisoned_ones(project, adapted):
    body = "loop = Loop(60, save_every=3, keep=1, bad_batch=attempt == 1 and 20); loop.fit()"
    finish(project, train=adapted(body))
    assert [attempt["resumed_from"] for attempt in project.stage()["attempts"]] == [None, 18]
    assert project.result() == whole(60)


def test_no_more_is_skipped_than_the_cap_allows(project, adapted):
    project.write({"train": adapted("loop = Loop(40, bad_batch=4); loop.fit()", guard={"max_skipped": 0})})
    stage = project.run(code=1)["stages"]["train"]
    assert (stage["state"], len(stage["attempts"])) == ("failed", 2)
    assert "guard.max_skipped" in stage["reason"]


@pytest.mark.slow
def test_two_stages_that_save_to_one_folder_never_resume_from_each_other(project, adapted):
    first = adapted("loop = Loop(40, save_every=10); loop.fit(newest(loop))", "first.py")
    body = "loop = Loop(25, save_every=5, on_step=at(12, die)); loop.fit(newest(loop))"
    named = adapted("loop = Loop(45); loop.fit('out/toy-40')", "named.py", after=["train"])
    status = finish(project, first=first, train=adapted(body, after=["first"]), named=named)
    assert steps(project)[40:] == [*range(1, 13), *range(11, 26), *range(41, 46)]
    (warning,) = status["warnings"]
    assert warning.startswith("train: It was not resumed from out/toy-40")
    (out,) = project.dir.glob("**/out")
    assert sorted(path.name for path in out.iterdir()) == ["toy-10", "toy-20", "toy-30", "toy-40"]


@pytest.mark.slow
def test_a_branch_starts_from_a_save_that_was_ordered_for_it_and_one_that_does_not_is_told_of(
    project, adapted
):
    stage = adapted("loop = Loop(40); loop.fit()")
    good = stage | {"inputs": {"start_from": "train@33"}}
    status = finish(project, train=stage, good=good, bad=stage | {"inputs": {"model": "train@33"}})
    assert project.result("good") == {"weight": whole(33)["weight"] + whole(40)["weight"]}
    (warning,) = status["warnings"]
    assert warning.startswith("bad: It starts far above its parent's loss")
    assert [message["stage"] for message in told(project, "warning")] == ["bad"]


def test_an_error_that_the_script_swallows_does_not_make_the_stage_done(project, adapted):
    body = """
loop = Loop(30, save_every=10, on_step=at(15, lambda: 1 / 0))
try:
    loop.fit()
except Exception:
    pass
"""
    finish(project, train=adapted(body))
    assert project.result() == whole(30)


def test_a_second_training_is_not_resumed_from_the_first(project, adapted):
    body = "Loop(20, save_every=10).fit(); loop = Loop(30, 'later', on_step=at(5, die)); loop.fit()"
    finish(project, train=adapted(body))
    assert steps(project, folder="out") == list(range(1, 21))
    assert steps(project, folder="later") == [*range(1, 6), *range(1, 31)]
    assert "trains more than once" in told(project, "warning")[0]["reason"]
    assert project.stage()["step"] == 50


def test_a_second_training_is_not_handed_the_ordered_save_of_the_first(project, adapted):
    body = """
Loop(30).fit()
loop = Loop(10, "later", on_step=at(5, die))
loop.fit(os.environ["CAMPAIGN_RESUME"] or None)
"""
    status = finish(project, train=adapted(body, checkpoints={"every": "0.1s"}))
    assert status["stages"]["train"]["attempts"][1]["resumed_from"] > 0
    assert project.result() == whole(10)
    assert "trains more than once" in status["warnings"][0]


@pytest.mark.parametrize("layout", ["auto", "marker"])
def test_a_script_with_checkpoints_of_another_kind_is_handed_its_own(project, adapted, layout):
    body = """
def on_step(step):
    if step == 10:
        (folder := Path(os.environ["CAMPAIGN_CHECKPOINTS"], "step-10")).mkdir()
        (folder / "mine.json").write_text(json.dumps([loop.step, loop.weight]))
        (folder / ".complete").touch()
    at(50, die)(step)
loop = Loop(60, on_step=on_step)
if resume := os.environ["CAMPAIGN_RESUME"]:
    loop.step, loop.weight = json.loads(Path(resume, "mine.json").read_text())
loop.fit()
"""
    status = finish(project, train=adapted(body, checkpoints={"every": "0.1s", "layout": layout}))
    assert [attempt["resumed_from"] for attempt in status["stages"]["train"]["attempts"]] == [None, 10]
    assert (project.result(), status["warnings"]) == (whole(60), [])


def test_an_ordered_save_that_fails_is_told_of_and_is_not_taken_for_the_cause_of_a_crash(project, adapted):
    body = """
def full(path):
    raise OSError(122, "Disk quota exceeded")
loop = Loop(60, on_step=at(50, die))
loop.write = full
loop.fit()
"""
    finish(project, train=adapted(body, checkpoints={"every": "0.1s"}))
    assert "Disk quota exceeded" in told(project, "warning")[0]["reason"]
    assert project.result() == whole(60)


def test_an_adapter_that_fails_steps_aside_once_and_the_log_takes_over(project, adapted):
    body = f"""
def on_step(step):
    while step == 30 and not os.path.exists("{project.root}/told"):  # until the job has heard of it
        time.sleep(0.02)
    print(f"step {{step}}/30 loss 1")
loop = Loop(30, on_step=on_step)
loop.fit()
"""
    finish(project, train=adapted(body, env={"ADAPTER_FAILS_AT": "7"}))
    assert project.result() == whole(30)
    assert project.notes().count("adapter steps aside") == 1
    assert (project.stage()["source"], project.stage()["step"]) == ("log", 30)


def test_with_the_adapter_off_nothing_is_changed(project, adapted):
    body = "loop = Loop(10, save_every=5); loop.fit(); assert not hasattr(loop, 'run')"
    stage = finish(project, train=adapted(body, adapter="off"))["stages"]["train"]
    assert (stage["state"], stage["source"], stage["checkpoint"]) == ("done", None, None)


NOTES_ITS_IMPORT = "import os\nprint(os.getpid(), file=open(os.environ['TRACE'] + '.imports', 'a'))\n"
DIES_THRICE = "loop = Loop(20, save_every=2, on_step=at(5 * attempt, die, min(attempt, 3))); loop.fit()"


def importers(project):
    return (project.root / "trace.imports").read_text().split()


@pytest.mark.slow
@pytest.mark.torch
def test_a_warm_parent_preloads_what_the_last_attempt_imported_also_in_the_next_job(project, adapted):
    (project.root / "site/toyframe_extra.py").write_text(NOTES_ITS_IMPORT)
    stop = "lambda: (os.system('campaign stop --no-wait --dir $CAMPAIGN_DIR'), time.sleep(600))"
    body = f"import toyframe_extra\nif attempt == 1: die = {stop}\n{DIES_THRICE}"
    project.start({"train": adapted(body, restart="warm", grace="1s")})
    assert project.until_settled()["stages"]["train"]["state"] == "stopped"
    assert len(project.run()["stages"]["train"]["attempts"]) == 4
    assert len(importers(project)) == 2  # the first attempt's rank, and the second job's parent
    assert "an earlier attempt imported toyframe, toyframe_extra" in project.notes()


@pytest.mark.slow
@pytest.mark.torch
def test_the_parent_that_there_is_adds_the_framework(project, adapted):
    (project.root / "site/toyframe_extra.py").write_text(NOTES_ITS_IMPORT)
    body = f"import toyframe_extra\nprint('child of', os.getppid())\n{DIES_THRICE}"
    finish(project, train=adapted(body, restart="warm"))
    parents = re.findall(r"child of (\d+)", project.cli("logs", "train").stdout)
    assert parents == importers(project)[1:] * 4


@pytest.mark.slow
@pytest.mark.torch
def test_a_framework_that_cannot_be_forked_costs_one_cold_start(project, adapted):
    (project.root / "site/toyframe_extra.py").write_text(f"{NOTES_ITS_IMPORT}os.environ.get('RANK')")
    body = f"import sys, toyframe_extra\nprint('forked', '__campaign_parent__' in sys.modules)\n{DIES_THRICE}"
    finish(project, train=adapted(body, restart="warm"))
    forked = re.findall(r"forked (\w+)", project.cli("logs", "train").stdout)
    assert forked == ["True", "False", "True", "True"]
    assert "without the framework preloaded, because importing toyframe_extra reads RANK" in project.notes()


@pytest.mark.slow
@pytest.mark.torch
def test_a_scripts_own_copy_of_a_framework_is_never_replaced_by_a_preloaded_one(project, adapted):
    (project.root / "site/toyframe_extra.py").write_text("raise ImportError('the installed copy')")
    (own := project.root / "own").mkdir()
    (own / "toyframe_extra.py").write_text(NOTES_ITS_IMPORT)
    body = f"import sys; sys.path.insert(0, {str(own)!r}); import toyframe_extra\n{DIES_THRICE}"
    finish(project, train=adapted(body, restart="warm"))
    assert (len(importers(project)), "preloaded" in project.notes()) == (4, False)
