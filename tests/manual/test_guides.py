"""The short guides and the troubleshooting page agree with the product."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual.pages import ROOT, commands, page, run, write_files
from tests.trainers.faults import OFFLINE
from tests.trainers.holding import hold_before_save

MESSAGES = re.findall(r"^### `(.+)`$", page("troubleshooting.md"), re.MULTILINE)


def texts_in(file):
    """Its strings, with {} for each field of an f-string."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_each_message_in_troubleshooting_is_in_the_source():
    assert len(MESSAGES) == page("troubleshooting.md").count("\n### ") > 0
    source = "\n".join(text for file in (ROOT / "campaign").rglob("*.py") for text in texts_in(file))
    patterns = {each: r"(?:\{\}|%s)+".join(map(re.escape, each.split("…"))) for each in MESSAGES}
    missing = [message for message, pattern in patterns.items() if not re.search(pattern, source)]
    assert not missing, "\n".join(missing)


@pytest.mark.parametrize("name", ["aurora.md", "planning.md"])
def test_a_guides_checks_and_forecasts_print_what_it_shows(project, name):
    assert write_files(page(name), project.folder)
    shutil.copy(ROOT / "examples/tutorial/train.py", project.folder)
    for command in commands(page(name)):
        run(project, command, exact=True)


@pytest.fixture
def moving(project):
    """The page's commands: to move a Trainer script, to move a loop, and to read the loop's log."""
    write_files(page("moving.md"), project.folder)
    project.dir = project.folder / "runs/moved"
    return commands(page("moving.md"))


@pytest.fixture
def half_done_loop(project):
    shutil.copy(Path(__file__).with_name("old_trainer.py"), project.folder / "train.py")
    subprocess.run([sys.executable, "train.py", "--save-dir", "ckpt", "--steps", "45"], check=True)


@pytest.mark.slow
@pytest.mark.usefixtures("half_done_loop")
def test_a_half_done_loop_goes_on_from_its_checkpoint(project, moving):
    for command in moving[1:]:
        run(project, command, exact=True)
    assert [attempt["resumed_from"] for attempt in project.stage()["attempts"]] == [40]
    assert sorted(path.name for path in Path("ckpt").glob("step-*")) == ["step-20", "step-40", "step-60"]


@pytest.mark.slow
@pytest.mark.usefixtures("half_done_loop", "moving")
def test_without_its_marker_the_loop_is_not_started_until_an_update_names_it(project):
    failed = project.json("run", "loop.yaml", "--set", "train.checkpoints.marker=null", code=1)
    assert failed["stages"]["train"]["attempts"] == []
    (attempt,) = project.json("run", "loop.yaml", "--update")["stages"]["train"]["attempts"]
    assert attempt["resumed_from"] == 40


@pytest.mark.trainers
def test_a_half_done_trainer_script_goes_on_from_its_checkpoint(project, moving):
    project.use(OFFLINE)
    shutil.copy(ROOT / "examples/tutorial/train.py", project.folder)
    hold_before_save(project, "checkpoint-100")
    with subprocess.Popen(
        [sys.executable, "train.py"], env=os.environ | {"CAMPAIGN_ATTEMPT": "1"}
    ) as old_run:
        try:
            state = Path("out/checkpoint-50/trainer_state.json")
            project.wait(lambda: state.exists() and state.read_text().endswith("}\n"), "a save", timeout=300)
        finally:
            old_run.kill()
    run(project, moving[0], exact=True)
    (attempt,) = project.stage()["attempts"]
    assert (attempt["resumed_from"], attempt["step"]) == (50, 70)
    assert state.exists()
