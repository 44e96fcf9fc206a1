"""Reads the public surface of whichever version `python` has installed, from the outside."""

import json
import re
import shutil
from pathlib import Path

from tests.release import archive, spellings
from tests.release.compare import fields
from tests.release.views import call

HERE = Path(__file__).parent

PROVIDERS = "campaign_providers.parsl_providers"
NAMES = {
    "campaign": [
        "campaign:*",
        "campaign:__version__",
        "campaign.spec.recipe:Recipe",
        "campaign.spec.recipe:RecipeInput",
    ],
    "providers": [f"{PROVIDERS}:{kind}JobProvider" for kind in ("Local", "Slurm", "PBS")],
    "train": ["campaign.train:*"],
}

# In this order, on the stopped campaign and beside it. Those of `views.VIEWS` are held value by value.
CALLS = (
    "check local.yaml",
    "logs train",
    "explain runs/demo/stages/train/logs/job-000001.log --exit-code 1",
    "replay runs/demo/stages/train/curves/attempt-000002.csv",
    "forecast --nodes 8 --work 2d",
    "forecast batch.yaml --work 1h",
    "report -o page.html",
    "hosts exclude node9 --for 1h",
    "hosts clear node9",
    "artifacts pin train@40",
    "artifacts pin train@40 --remove",
    "artifacts prune --dry-run --keep 1",
    "rollback pretrain --to 4",
    "branch train@55 --like tune --name late",
    "run local.yaml --repair",
    "stop",
    "remote flow local.yaml",
)
# With an output damaged. Each needs an interpreter of its own, as `--json` prints only one error in each.
FAILING = ("artifacts verify", "check missing.yaml", "status --no-such-flag", "logs missing")


def commands(python, folder):
    """Every command's arguments and flags, as `--help` shows them."""
    found, level = {}, [""]
    while level:
        answers = call([f"{command} --help" for command in level], folder, python)
        helps = {command: text for command, (_, text) in zip(level, answers, strict=True)}
        found |= {f"campaign {command}".strip(): _read_help(text) for command, text in helps.items()}
        level = [
            f"{command} {entry.split()[0]}".strip()
            for command, text in helps.items()
            for heading in re.findall(r"^(?!Options|Arguments)([A-Z][a-z ]+):$", text, re.MULTILINE)
            for entry in _entries(text, heading)
        ]
    return found


def _entries(text, heading):
    section = re.search(rf"^{heading}:\n((?:  .*\n?)*)", text, re.MULTILINE | re.IGNORECASE)
    return re.split(r"^  (?=\S)", section[1], flags=re.MULTILINE)[1:] if section else []


def _read_help(text):
    found = {}
    for position, entry in enumerate(_entries(text, "Arguments"), 1):
        found[f"argument {position}"] = _limits(entry) | ({"many": True} if "..." in entry.split()[0] else {})
    for entry in _entries(text, "Options"):
        words = re.split(r"\s{2,}|\n", entry)[0].replace(", ", " ").replace(" / ", " ").split()
        facts = {"takes a value": not words[-1].startswith("-"), **_limits(entry)}
        if choices := re.fullmatch(r"\{(.*)\}", words[-1]):
            facts["choices"] = dict.fromkeys(choices[1].split(","), True)
        found |= {word: facts for word in words if word.startswith("-")}
    return found


def _limits(entry):
    notes = re.search(r"\[([^][]*)\]$", " ".join(entry.split()))
    notes = notes[1].split("; ") if notes else []
    facts = {} if "required" in notes else {"optional": True}
    for note in notes:
        if note.startswith("default: "):
            facts["default"] = note.removeprefix("default: ")
    return facts


def keys(python, folder):
    """Each key of a campaign file and of a recipe's `with`, with its default and choices, from `schema`."""
    ((_, text),) = call(["schema"], folder, python)
    schema, found = json.loads(text), {}

    def walk(rule, where):
        if not isinstance(rule, dict):
            return
        if "$ref" in rule:
            walk(schema["$defs"][rule["$ref"].rpartition("/")[2]], where)
        facts = found.setdefault(where, {})
        facts |= {"default": rule["default"]} if "default" in rule else {}
        for choice in rule.get("enum", ()):
            facts.setdefault("choices", {})[str(choice)] = True
        for option in (*rule.get("anyOf", ()), rule.get("items")):
            walk(option, where)
        for name, inner in rule.get("properties", {}).items():
            if name in ("defaults", "profiles"):  # these repeat the other keys
                found[f"{where}.{name}"] = {}
            else:
                walk(inner, f"{where}.{name}")
        walk(rule.get("additionalProperties"), f"{where}.*")
        for case in rule.get("allOf", ()):
            walk(case["then"], f"{where}(recipe: {case['if']['properties']['recipe']['const']})")

    walk(schema, "")
    return {where.removeprefix("."): facts for where, facts in found.items() if where}


def answers(python, folder, calls):
    """The exit code and JSON fields of each call."""
    answered = call([f"{each} --json" for each in calls], folder, python)
    return {
        each: {"code": code, "fields": dict.fromkeys(sorted(fields(json.loads(output))), True)}
        for each, (code, output) in zip(calls, answered, strict=True)
    }


def json_answers(python, folder):
    archive.unpack("stopped", folder, python)
    found = answers(python, folder, CALLS)
    (folder / archive.RUN / "artifacts/prepare/rows").write_text("damaged")
    for failing in FAILING:
        found |= answers(python, folder, [failing])
    return found


def tour(python, folder):
    """What a campaign's own commands get: variables and notifications. It ends with one stage failed."""
    shutil.copy(HERE / "tour.yaml", folder)
    shutil.copy(HERE / "project/trainer.py", folder)
    found = {"answers": answers(python, folder, ["run tour.yaml", "status", "doctor --site local"])}
    run = folder / "runs/tour"
    names = r"^((?:CAMPAIGN|PET|MASTER|LOCAL)_\w+|(?:NODE_|GROUP_)?RANK|WORLD_SIZE|NNODES|PYTHONUNBUFFERED)="
    found["variables"] = {
        path.stem: dict.fromkeys(sorted(re.findall(names, path.read_text(), re.MULTILINE)), True)
        for path in sorted(run.glob("*.env"))
    }
    found["notifications"] = {}
    for message in map(json.loads, (run / "notifications.txt").read_text().splitlines()):
        known = found["notifications"].setdefault(message["event"], {"version": message["version"]})
        known |= dict.fromkeys(sorted(fields(message)), True)
    return found


def start_spellings(python, folder):
    """Starts and stops a campaign, so that its plan holds what each spelling has come to."""
    shutil.copy(HERE / "project/trainer.py", folder)
    (folder / "demo.yaml").write_text(spellings.campaign_file())
    assert [code for code, _ in call(["run demo.yaml --detach", "stop --now"], folder, python)] == [0, 0]


def by_spelling(declarations):
    return {keys: declarations[f"s{number}"]["stage"] for number, keys in enumerate(spellings.STAGE)}
