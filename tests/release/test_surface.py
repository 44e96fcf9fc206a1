"""Programs and campaign files that were written against the release keep working."""

import json
import signal
import subprocess
import sys

import pytest

from tests.release import spellings, surface
from tests.release.archive import blank, placeholders, recorded
from tests.release.compare import differences, newly_required
from tests.release.names import describe_all
from tests.release.outcome import stored_stages
from tests.release.views import call
from tests.support.campaigns import CAMPAIGN, toy

PYTHON = sys.executable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the release was recorded on Linux")


@pytest.mark.parametrize("group", ["campaign", "providers", pytest.param("train", marks=pytest.mark.torch)])
def test_python_names_and_their_arguments(group):
    released, today = recorded("names")[group], describe_all(surface.NAMES[group])
    assert differences(released, today) + newly_required(released, today) == []


def test_commands_and_flags(tmp_path):
    released, today = recorded("commands"), surface.commands(PYTHON, tmp_path)
    assert differences(released, today) == []
    added = [
        (command, flag) for command in released for flag in today[command] if flag not in released[command]
    ]
    assert [(command, flag) for command, flag in added if "optional" not in today[command][flag]] == []


def test_campaign_file_keys_with_their_defaults_and_choices(tmp_path):
    released, today = recorded("keys"), surface.keys(PYTHON, tmp_path)
    for key in ("site.scheduler", "site.launcher", "stages.*.checkpoints.layout"):
        del released[key]["choices"]  # other packages add to these, so the tests of spellings try each one
    assert differences(released, today) == []


def test_the_defaults_of_forecast(tmp_path):
    given = "--node-mtbf 3y --checkpoint-cost 10s --restart-cost 2m --queue-wait 1h --walltime 24h --work 30d"
    answers = call([f"forecast --nodes 8 --json {flags}" for flags in ("", given)], tmp_path)
    implied, spelt = ({**json.loads(output), "assumptions": None} for _, output in answers)
    assert implied["stages"]
    assert implied == spelt


def test_other_spellings_of_a_stage_mean_what_they_did(project):
    surface.start_spellings(PYTHON, project.folder)
    today = blank(json.dumps(surface.by_spelling(stored_stages(project))), placeholders(project.folder))
    released = recorded("spellings")
    whole = {keys: released[""] | changes for keys, changes in released.items()}
    assert differences(whole, json.loads(today)) == []


def test_other_spellings_of_a_site_give_the_same_job(tmp_path):
    (tmp_path / "demo.yaml").write_text("stages: {train: {command: 'true'}}")
    sites = [site for pair in spellings.SITE.items() for site in pair]
    answers = call([f"check demo.yaml --json --set 'site={site}'" for site in sites], tmp_path)
    assert {code for code, _ in answers} == {0}
    assert answers[::2] == answers[1::2]


def test_json_fields_and_exit_codes(project):
    project.use({"XDG_CONFIG_HOME": str(project.root), "CAMPAIGN_REMOTE_STATE": str(project.root)})
    (project.folder / "toy.py").unlink()
    assert differences(recorded("answers"), surface.json_answers(PYTHON, project.folder)) == []


@pytest.mark.slow
def test_variables_and_notifications(project):
    project.dir = project.folder / "runs/tour"
    released = recorded("tour")
    for variables in released["variables"].values():
        for internal in ("CAMPAIGN_FAULTS", "CAMPAIGN_REPLAY", "CAMPAIGN_SKIP"):  # as its manual called them
            variables.pop(internal, None)
    assert differences(released, surface.tour(PYTHON, project.folder)) == []


def test_ctrl_c_exits_130(project):
    project.write({"train": toy(f"--until {project.gate}")})
    with subprocess.Popen([*CAMPAIGN, "run", "demo.yaml"], stdout=subprocess.PIPE, text=True) as driver:
        assert any("running" in line for line in driver.stdout)
        driver.send_signal(signal.SIGINT)
        driver.stdout.read()
    assert driver.returncode == 130


def test_launch_exits_as_its_command_did(project):
    project.cli("launch", "--site", "local", "-n", "1", "--", "sh", "-c", "exit 7", code=7)
