"""`matrix` and `best`, from a script."""

import pytest

from tests.workflow.test_apps import script

SWEEP = """
@stage_app(matrix={"env.LR": %s}, outputs={"hf": File})
def tune():
    return 'echo $LR > "$CAMPAIGN_OUTPUT_HF"'

@stage_app(outputs={"scores": Metrics})
def score(model: File):
    return f'''echo '{{"loss": '$(cat {model})'}}' > "$CAMPAIGN_OUTPUT_SCORES" '''

@stage_app(outputs={"hf": File})
def grpo(model: File):
    return f'cp {model} "$CAMPAIGN_OUTPUT_HF"'

tuned = tune()
scores = score(tuned)
last = grpo(tuned.hf.best_by("score.loss"))
"""
REATTACH = """
print({label: each.read()["loss"] for label, each in scores.result().items()}, last.result().path.read_text())
try:
    stage_app(lambda model: ["cat", model])(tuned, stage_name="listed")
except Exception as error:
    print(error)
"""


@pytest.mark.slow
def test_a_scripts_sweep_ends_with_no_driver_and_can_be_edited(project):
    assert script(project, SWEEP % [0.2, 0.1] + "os.kill(os.getpid(), 9)").returncode == -9
    assert project.until_settled()["stages"]["grpo"]["choices"]["model"]["winner"] == "tune@lr-0p1"
    done = script(project, SWEEP % [0.2, 0.1] + REATTACH)
    assert done.stdout.startswith("{'lr-0p2': 0.2, 'lr-0p1': 0.1} 0.1\n"), done.stderr
    assert "return the command as one string" in done.stdout
    assert "tune@lr-0p3: new stage" in script(project, SWEEP % [0.2, 0.1, 0.3]).stderr
    done = script(project, SWEEP % [0.2] + REATTACH, executor='"demo", update=True')
    assert done.stdout.startswith("{'lr-0p2': 0.2} 0.2\n"), done.stderr
    assert project.until_settled()["state"] == "done"


AFTER_AN_APP = """
import threading
declared = threading.Event()
ready = parsl.python_app(lambda: declared.wait())()
"""


@pytest.mark.slow
@pytest.mark.parametrize("call", ["tune(", "score(tuned, "])
def test_a_sweep_or_its_scoring_may_wait_for_an_ordinary_app(project, call):
    body = (SWEEP % [0.2, 0.1]).replace(f"= {call.rstrip(', ')})", f"= {call}after=ready)")
    assert "after=ready" in body
    done = script(project, AFTER_AN_APP + body + "declared.set()" + REATTACH)
    assert done.stdout.startswith("{'lr-0p2': 0.2, 'lr-0p1': 0.1} 0.1\n"), done.stderr
