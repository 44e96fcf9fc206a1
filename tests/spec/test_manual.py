"""The manual, the shipped example and the JSON Schema agree with the loader."""

import json
import re
from importlib.resources import files
from pathlib import Path

import pytest

from campaign.spec import keys, section_keys
from campaign.spec.document import read_document
from campaign.spec.load import load_plan
from campaign.spec.schema import json_schema
from campaign.spec.sites import resolve_site
from campaign.spec.spelling import shapes

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [(DOCS / page).read_text() for page in ("campaign-file.md", "sites.md")]
EXAMPLES = [block for page in PAGES for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)]


def plans(file):
    return [load_plan(file, profile) for profile in (None, *read_document(file, "").section("profiles"))]


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_loads(tmp_path, example):
    for page in PAGES:
        for text, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", page, re.DOTALL):
            (tmp_path / name).write_text(text)
    file = tmp_path / "example.yaml"
    file.write_text(example)
    if "stages:" in example:
        assert all(plan.stages for plan in plans(file))
    else:
        assert resolve_site(file, tmp_path).queues


def test_every_profile_of_the_shipped_campaign_loads():
    loaded = plans(Path(str(files("campaign_recipes") / "auroragpt.yaml")))
    assert {plan.stages["sft"].site.name for plan in loaded} >= {"local", "aurora", "polaris"}


def test_every_key_is_in_the_manual():
    models = [value for name, value in (vars(keys) | vars(section_keys)).items() if name.endswith("Keys")]
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", "".join(PAGES)))))
    assert {key for model in models for key in shapes(model)} <= documented


def test_the_schema_is_whole():
    schema = json_schema()
    assert set(re.findall(r'"#/\$defs/([^"]+)"', json.dumps(schema))) <= schema["$defs"].keys()
    stage = schema["$defs"]["StageKeys"]
    assert stage["properties"].keys() == shapes(keys.StageKeys).keys()
    assert stage["additionalProperties"] is False
    assert "sft" in [rule["if"]["properties"]["recipe"]["const"] for rule in stage["allOf"]]
