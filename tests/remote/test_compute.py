"""The real SDK and the real endpoint code, with a stand-in for the web service between them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from campaign.base.errors import CampaignError
from campaign.remote import client, registry
from campaign.remote.config import Endpoint, load_config
from tests.remote.asking import first_jobs, request
from tests.remote.stand_in import ENDPOINT, SECRET, TOKEN, Trouble
from tests.remote.test_handle import WITHOUT_GLOBUS
from tests.support.campaigns import toy
from tests.support.cluster import slurm_cluster
from tests.support.toy import expected


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.1)


def call(message=None, patience=120, **endpoint):
    compute = client.Compute(interactive=False, say=print)
    compute._client._compute_web_client.v3.retry_config.max_sleep = 0
    return compute.call(Endpoint(**{"id": ENDPOINT} | endpoint), message or request("status", "k"), patience)


def answering(reply):
    """An executable that stands in for the site's, where only the way there is tested."""
    return ["sh", "-c", f"cat >/dev/null; echo Welcome; echo '{json.dumps(reply)}'"]


FINE = {"version": 1, "ok": True}


@pytest.fixture
def cluster():
    with slurm_cluster(2) as cluster:
        yield cluster


@pytest.mark.slurm
def test_start_follow_and_stop_on_slurm(cluster, project, site, configure):
    """The service accepts the submission and answers 502, so the SDK sends it again and it runs twice."""
    settings = {"queue": "debug", "account": "Science"}
    configure(
        endpoints={"site": load_config().endpoints["site"].model_dump() | {"user_endpoint_config": settings}}
    )
    stage = toy(f"--pace 0.2 --until {project.gate}", nodes=2, walltime="10m")
    project.write({"train": stage | {"command": "env; " + stage["command"]}}, site="slurm")
    site.after["submit"] = [Trouble(502)]
    project.use(cluster.env)
    started = project.json("remote", "run", "demo.yaml", "--endpoint", "site")
    assert started["state"] == "running"
    assert [body["user_endpoint_config"] for body in site.submissions] == [settings] * 2
    project.until_saved()
    project.wait(lambda: all((site.folder / f"{task}.json").exists() for task in site.tasks), "both tasks")
    assert len(first_jobs(project)) == project.state().plans.revision == 1

    train = project.json("remote", "status", "demo.yaml", "--endpoint", ENDPOINT)["stages"]["train"]
    assert (train["state"], len(train["attempts"][0]["hosts"])) == ("running", 2)
    assert (train["jobs"][0]["id"], "RUNNING") in [row[:2] for row in cluster.queue()]

    assert "Stopped demo" in project.cli("remote", "stop").stdout
    project.wait(lambda: not cluster.queue(), "the queue to empty")
    stopped = project.json("remote", "status", "demo", "--watch", code=1)
    assert stopped["state"] == "stopped"
    saved = json.loads(Path(stopped["stages"]["train"]["checkpoint"]["path"], "state.json").read_text())
    assert saved["value"] == expected(saved["step"])
    assert len(site.functions) == 1
    written = b"".join(path.read_bytes() for path in (project.root / "work").rglob("*") if path.is_file())
    assert b"CAMPAIGN_STAGE=train" in written
    assert SECRET.encode() not in written
    assert TOKEN.encode() not in written


def other_python():
    """Of another minor version, and one that an endpoint can run on."""
    names = [f"python3.{minor}" for minor in range(15, 9, -1) if minor != sys.version_info.minor]
    pyenv = shutil.which("pyenv")
    shims = Path(pyenv).resolve().parents[1] if pyenv else Path(os.environ.get("PYENV_ROOT", "/nowhere"))
    for name in names:
        for python in filter(None, (*shims.glob(f"versions/*/bin/{name}"), shutil.which(name))):
            if subprocess.run([python, "-c", ""], capture_output=True).returncode == 0:
                return python
    pytest.skip("there is no other Python on the PATH or in pyenv")


def test_what_the_client_sends_runs_on_another_python_with_nothing_installed(project, globus):
    python = other_python()
    project.write({"train": toy("--steps 3")})
    with pytest.raises(CampaignError, match="has not answered"):
        call(request("run", "k", file=str(project.folder / "demo.yaml")), patience=0)
    [(function, [payload])] = globus.submissions[0]["tasks"].items()
    name, source = globus.functions[function].split("\nst\n")[1].split(":", 1)
    script = f"{source}\nimport json, sys\nprint(json.dumps({name}(**json.load(sys.stdin))))"
    arguments = payload.rpartition("\n11\n")[2]
    done = subprocess.run([python, "-I", "-c", script], input=arguments, capture_output=True, text=True)
    assert json.loads(done.stdout)["ok"], done.stderr
    project.until_settled()
    assert project.result()["value"] == expected(3)


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"online": False}, "is offline: start it"),
        ({"oldest_sdk": "99.0.0"}, "pip install --upgrade globus-compute-sdk"),
        ({"allowed": []}, "added to `allowed_functions`"),
        ({"before": {"submit": [Trouble(429)] * 6}}, "wait a minute.*--key k"),
        ({"before": {"submit": [Trouble(413)]}}, "--on-site"),
        ({"before": {"submit": [Trouble(422)]}}, "user_endpoint_config"),
        ({"before": {"result": [Trouble(404)] * 2}}, "result was lost.*--key k"),
        ({}, "has not answered.*--key k"),
    ],
)
def test_each_trouble_says_what_to_do(globus, change, advice):
    vars(globus).update(change)
    with pytest.raises(CampaignError, match=advice):
        call(patience=0)
    assert globus.online or not globus.submissions


def test_a_lost_result_is_asked_for_again_under_the_same_key(site):
    site.before["result"] = [Trouble(404)]
    assert call(campaign=answering(FINE)) == FINE
    first, second = site.submissions
    assert first["tasks"] == second["tasks"]


def test_a_site_that_is_not_what_it_should_be(site):
    assert "/nowhere/campaign cannot be started" in call(campaign="/nowhere/campaign")["error"]
    too_old = call(campaign=["sh", "-c", "echo No such command >&2; exit 2"])
    assert "exited 2 (No such command); set the endpoint's `campaign`" in too_old["error"]
    with pytest.raises(CampaignError, match="the same parsl-campaign on both sides"):
        call(campaign=answering(FINE | {"version": 2}))


def test_the_function_is_registered_once_and_again_if_it_is_gone(project, site):
    function = project.cli("remote", "register").stdout.strip()
    call(campaign=answering(FINE))
    assert list(site.functions) == [function] == [project.json("remote", "register")["function_id"]]
    source = site.functions.pop(function)
    call(campaign=answering(FINE))
    assert list(site.functions) == [registry.known_id()] != [function]
    site.functions[function], site.allowed = source, [function]
    assert call(campaign=answering(FINE), function=function) == FINE


def test_without_the_extra(globus):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_GLOBUS, "remote", "status"], capture_output=True, text=True
    )
    assert (done.returncode, "pip install 'globus-compute-sdk" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "typed", "cause"),
    [
        ("", None, "say which endpoint"),
        (f"endpoints: {{aurora: {ENDPOINT}}}", "polaris", "one of aurora"),
        ("endpoints: {aurora: {id: 7-7}}", None, "endpoints.aurora.id: expected a UUID"),
        (f"endpoints: {{a: {{id: {ENDPOINT}, workdir: here}}}}", None, "expected an absolute path"),
        ("client_secret: hush", None, "client_secret: there is no such key$"),
        ("endpoints: [\n", None, "not valid YAML"),
    ],
)
def test_bad_settings(home, text, typed, cause):
    (home / ".config/campaign/globus.yaml").write_text(text)
    with pytest.raises(CampaignError, match=cause):
        load_config().endpoint(typed)
