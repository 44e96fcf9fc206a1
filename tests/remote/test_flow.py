"""Flow definitions, checked against the documented fields and then run against a real site's end."""

import json
from pathlib import Path

import pytest

from campaign.base.errors import BadInput
from campaign.cli.remote.flow import flow
from campaign.remote.config import Config
from campaign.remote.handler import handle
from campaign.spec.load import load_plan
from tests.remote import flows
from tests.remote.asking import ask, first_jobs
from tests.remote.stand_in import ENDPOINT, FAR, NEAR
from tests.remote.test_transfers import flip, put_artifact
from tests.support.campaigns import toy

EXAMPLES = Path(__file__).parents[2] / "examples/globus"
TRIGGER = {"source": {"id": FAR, "path": "/base"}, "destination": {"id": NEAR, "path": "/inbox/the base"}}


def written(folder, **options):
    flow(out=folder, **options)
    definition, schema = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("definition", "input_schema")
    )
    flows.check(definition)
    return definition, schema


@pytest.fixture
def fire(project, globus):
    def compute(parameters):
        assert parameters["endpoint_id"] == ENDPOINT
        [task] = parameters["tasks"]
        return {"results": [{"output": handle(json.dumps(task["kwargs"]["request"]).encode())}]}

    def fire(options, inputs, spoil=lambda sent: None, **more):
        documents = written(project.root / "flow", **options)
        providers = {flows.COMPUTE: compute, flows.TRANSFER: lambda request: spoil(globus.copy(request))}
        end, data = flows.run(*documents, {"function_id": "f", **inputs}, providers, **more)
        return end, data["call"]["details"]["results"][0]["output"]

    put_artifact(globus.far / "base")
    return fire


def test_data_lands_and_starts_the_campaign_once(project, fire):
    project.write(
        {"train": toy(f"--pace 0.2 --until {project.gate}", inputs={"data": {"type": "directory"}})}
    )
    options = {"file": str(project.folder / "demo.yaml"), "slot": "train.data"}
    inputs = TRIGGER | {"manifest": True}
    end, reply = fire(options, inputs, flip)
    assert (end, "b.bin does not match" in reply["error"], project.dir.exists()) == ("Refused", True, False)

    end, reply = fire(options, inputs)
    assert (end, reply["state"]) == ("Done", "running")
    [start] = project.wait(lambda: project.trace("start"), "the trainer")
    assert start["inputs"] == {"CAMPAIGN_INPUT_DATA": str(project.root / "inbox/the base")}

    ask("stop", "stop", dir=project.dir, now=True)
    assert fire(options, inputs)[1]["state"] == "stopped"
    assert fire({"repair": True}, {"dir": str(project.dir)})[1]["state"] == "stopped"
    assert len(first_jobs(project)) == 1


def test_a_flow_sees_a_campaigns_own_transfer_through_and_another_branches_it(project, globus, fire):
    project.write({"train": toy(f"--steps 1 --until {project.gate}", inputs={"model": "globus://far/base"})})
    end, reply = fire(
        {"transfer": False}, {"file": str(project.folder / "demo.yaml")}, wait=globus.end_transfer
    )
    assert (end, reply["state"], reply["transferring"]) == ("Done", "running", False)
    project.gate.touch()
    assert fire({"like": "train", "directory": str(project.dir)}, TRIGGER | {"branch": "other"})[0] == "Done"
    assert project.until_settled()["state"] == "done"
    assert project.trace("start", stage="other")[0]["inputs"]["CAMPAIGN_INPUT_MODEL"].endswith(
        "inbox/the base"
    )


def test_what_is_not_known_is_an_input(tmp_path, configure):
    assert written(tmp_path)[1]["required"] == ["endpoint_id", "function_id", "file", "source", "destination"]
    settings = {"id": ENDPOINT, "function": FAR, "user_endpoint_config": {"queue": "debug"}}
    configure(endpoints={"site": settings})
    definition, schema = written(tmp_path, file="/c.yaml", repair=True)
    assert schema["properties"] == {}
    assert definition["States"]["Call"]["Parameters"]["user_endpoint_config"] == {"queue": "debug"}
    with pytest.raises(BadInput, match="repair takes no update"):
        written(tmp_path, repair=True, update=True)


def test_the_examples_load():
    from ruamel.yaml import YAML

    config = Config.model_validate(YAML(typ="safe").load(EXAMPLES / "globus.yaml"))
    [source] = load_plan(EXAMPLES / "tune.yaml").stages["sft"].inputs.values()
    assert config.locate(source.location)[0] == config.collections["flare"].id
