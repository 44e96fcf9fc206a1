"""Scripts with no framework: the steps to skip, and saves that the job cannot see."""

SKIPS = """
import json, math, os, pathlib
skip = set(map(int, os.environ["CAMPAIGN_SKIP_STEPS"].split()))
weight = 0
for step in range(1, 61):
    if step not in skip:
        weight += math.nan if step == 24 else 1
        print(f"step {step}/60 loss {1 + 0 * weight}")
pathlib.Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps({"skipped": sorted(skip)}))
"""

RESUMES_BY_ITSELF = """
import os, pathlib, sys
state, poisoned_from = pathlib.Path(sys.argv[1]), int(sys.argv[2])
start = int(state.read_text()) if state.exists() else 0
for step in range(start + 1, 101):
    print(f"step {step}/100 loss {'nan' if step >= poisoned_from else 1}")
    state.write_text(str(step))
    if step == start + 20 < 100:
        os._exit(1)
pathlib.Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text("{}")
"""


def run(project, script, arguments="", code=0):
    (project.folder / "train.py").write_text(script)
    project.write({"train": {"command": f"python train.py {arguments}", "outputs": {"result": "metrics"}}})
    return project.run(code=code)


def test_the_steps_to_skip_are_offered_and_the_lineage_claims_no_more(project):
    run(project, SKIPS)
    assert project.result()["skipped"] == list(range(23, 35))
    lineage = str(project.json("artifacts", "lineage", "train.result"))
    assert "'skip_offered': [23, 34]" in lineage
    assert "'skip': [" not in lineage


def test_a_trainer_that_resumes_by_itself_makes_progress_and_is_not_said_to_start_over(project):
    status = run(project, RESUMES_BY_ITSELF, f"{project.root}/state 999")
    assert (len(status["stages"]["train"]["attempts"]), status["warnings"]) == (5, [])
    assert "step 0" not in project.notes()


def test_steps_that_count_within_each_epoch_are_not_taken_for_a_start_from_step_0(project):
    script = """
import os, pathlib
first = 2 if os.environ["CAMPAIGN_RESUME"] else 1
for step in range(1, 21):
    print(f"epoch {first} step {step} loss 1")
if first == 1:
    (folder := pathlib.Path(os.environ["CAMPAIGN_CHECKPOINTS"], "step-20")).mkdir()
    (folder / "state").write_text("1"), (folder / ".complete").touch(), os._exit(1)
pathlib.Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text("{}")
"""
    assert run(project, script)["warnings"] == []


def test_it_is_not_said_to_be_rolled_back_when_its_saves_are_out_of_reach(project):
    stage = run(project, RESUMES_BY_ITSELF, f"{project.root}/state 25", code=1)["stages"]["train"]
    assert "cannot be rolled back" in stage["reason"]
    assert [attempt["action"] for attempt in stage["attempts"]] == ["relaunch", "stop"]
