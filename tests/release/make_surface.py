"""Records the release's public surface."""

import json
import os
import subprocess

from tests.release import archive, surface
from tests.release.make_projects import READ_STAGES

# The manual calls these internal.
INTERNAL_VARIABLES = {"AGENT", "AGENT_KEY", "ATTEMPT_MARK", "LAUNCH_RANK", "LOCAL_JOB", "VIRTUAL_NODES"}


def python_names(python, references):
    return json.loads(
        subprocess.check_output([python, "-P", surface.HERE / "names.py", *references], text=True)
    )


def record_spellings(python, folder):
    """Each spelling with only the keys that it changes, apart from the first, which has them all."""
    surface.start_spellings(python, folder)
    text = subprocess.check_output([python, "-P", "-c", READ_STAGES], cwd=folder, text=True)
    stages = surface.by_spelling(json.loads(archive.blank(text, archive.placeholders(folder, python))))
    plain = stages[""]
    del plain["name"]
    changes = {
        keys: {key: stage[key] for key in plain if stage[key] != plain[key]} for keys, stage in stages.items()
    }
    return changes | {"": plain}


def shortened(answers):
    """A field that is listed with its type need not be listed without it too."""
    for answer in answers.values():
        typed = {field.rpartition(": ")[0] for field in answer["fields"]}
        answer["fields"] = {field: True for field in answer["fields"] if field not in typed}
    return answers


def record_tour(python, folder):
    tour = surface.tour(python, folder)
    shortened(tour["answers"])
    for variables in tour["variables"].values():
        for name in INTERNAL_VARIABLES:
            variables.pop(f"CAMPAIGN_{name}", None)
    return tour


def make(python, work):
    for name in ("answers", "tour", "spellings"):
        (work / name).mkdir()
    tour = record_tour(python, work / "tour")
    os.environ.update(XDG_CONFIG_HOME=str(work), CAMPAIGN_REMOTE_STATE=str(work))  # for `remote flow`
    return {
        "names": {group: python_names(python, names) for group, names in surface.NAMES.items()},
        "commands": surface.commands(python, work),
        "keys": surface.keys(python, work),
        "spellings": record_spellings(python, work / "spellings"),
        "answers": shortened(surface.json_answers(python, work / "answers")),
        "tour": tour,
    }
