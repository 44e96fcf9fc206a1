"""The site's end, with no Globus in between."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from campaign.chain import control
from campaign.journal.events import StageFailure
from campaign.remote import actions, handler, idempotency
from tests.remote.asking import ask, deliver, first_jobs, request
from tests.support.campaigns import toy

WITHOUT_GLOBUS = (
    "import sys; sys.modules.update(globus_sdk=None, globus_compute_sdk=None);"
    "from campaign.cli.main import main; main()"
)


class Killed(BaseException):
    pass


def die(*_, **__):
    raise Killed


@pytest.fixture
def where(project):
    project.write({"train": toy(f"--pace 0.2 --until {project.gate}")})
    return {"file": str(project.folder / "demo.yaml"), "dir": str(project.dir)}


@pytest.fixture
def idle(monkeypatch):
    """No job is submitted, for tests of what a request writes."""
    monkeypatch.setattr(handler, "_reconcile", lambda state: (handler.describe(state, {}), [], None))


def standing(project):
    return project.state().status("train").state


def test_two_deliveries_at_once_start_one_campaign_and_a_late_one_lifts_no_stop(project, where):
    text = json.dumps(request("run", "k-1", **where))
    command = (sys.executable, "-c", WITHOUT_GLOBUS, "remote", "handle")
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(deliver, [text] * 2, [command] * 2))
    assert [(reply["state"], code) for reply, code in answers] == [("running", 0)] * 2
    assert sorted(reply["duplicate"] for reply, _ in answers) == [False, True]
    assert len(first_jobs(project)) == project.state().plans.revision == 1

    assert ask("stop", "k-2", **where)["state"] == "stopped"
    late = ask("run", "k-1", **where)
    assert (late["ok"], late["duplicate"], late["state"]) == (True, True, "stopped")
    assert ask("repair", **where)["state"] == "stopped"
    project.until_settled()

    assert ask("run", "k-3", **where)["state"] == "running"
    assert ask("stop", "k-2", **where)["state"] == "running"
    project.gate.touch()
    assert project.until_settled()["state"] == ask("status", file=where["file"])["state"] == "done"


def test_a_key_is_good_for_one_request(project, where, idle):
    assert ask("run", "k", **where)["ok"]
    elsewhere = project.root / "elsewhere"
    for reply in (ask("run", "k", **where | {"dir": elsewhere}), ask("stop", "k", **where)):
        assert (reply["code"], "different request" in reply["error"]) == (2, True)
    assert not elsewhere.exists()
    assert standing(project) == "ready"


DEATHS = [
    (handler, "_without_credentials"),
    (actions, "declare"),
    (handler, "_reconcile"),
    (idempotency.IdempotencyKey, "finish"),
]


def killed(monkeypatch, at, *arguments, **fields):
    with monkeypatch.context() as patch:
        patch.setattr(*at, die)
        with pytest.raises(Killed):
            ask(*arguments, **fields)


@pytest.mark.parametrize("at", DEATHS[1:], ids=lambda at: at[1])
def test_a_killed_handler_loses_nothing(project, where, monkeypatch, at):
    killed(monkeypatch, at, "run", "k", **where)
    assert ask("run", "k", **where)["state"] == "running"
    assert len(first_jobs(project)) == project.state().plans.revision == 1


@pytest.mark.parametrize("at", DEATHS, ids=lambda at: at[1])
@pytest.mark.parametrize("since", ["stopped", "failed"])
def test_a_killed_handler_undoes_nothing_that_came_after_it(project, where, idle, monkeypatch, at, since):
    ask("run", "first", **where)
    killed(monkeypatch, at, "run", "k", **where)
    state = project.state()
    if since == "stopped":
        control.stop(state, None, now=False)
    else:
        state.record(state.plans.stages["train"], StageFailure(reason="It broke."))
    assert ask("run", "k", **where)["state"] == since
    ask("run", "fresh", **where)
    assert standing(project) == "ready"


def test_a_stop_in_the_midst_of_a_delivery_holds(project, where, idle, monkeypatch):
    ask("run", "first", **where)
    propose = actions.propose_plan

    def propose_slowly(*arguments):
        control.stop(project.state(), None, now=False)
        return propose(*arguments)

    monkeypatch.setattr(actions, "propose_plan", propose_slowly)
    assert ask("run", "k", **where)["state"] == "stopped"


def test_a_killed_stop_is_not_given_twice(project, where, idle, monkeypatch):
    ask("run", "first", **where)
    killed(monkeypatch, (idempotency.IdempotencyKey, "finish"), "stop", "k", **where)
    ask("run", "second", **where)
    ask("stop", "k", **where)
    assert standing(project) == "ready"


def test_a_refused_request_can_be_tried_again_but_lifts_no_later_stop(project, where, idle):
    file = project.folder / "demo.yaml"
    good = file.read_text()
    file.write_text("stages: [")
    assert [ask("run", key, file=file)["code"] for key in ("a", "b")] == [2, 2]
    file.write_text(good)
    assert ask("run", "a", file=file)["ok"]
    file.write_text("stages: [")
    assert ask("stop", "c", file=file)["ok"]
    file.write_text(good)
    assert ask("run", "b", file=file)["state"] == "stopped"


def test_a_branch_is_added_once(project, where, idle):
    ask("run", "first", **where)
    fields = {"artifact": "train@5", "like": "train", "branch": "tuned", "input": "model", **where}
    assert ask("branch", "b", **fields)["status"]["stages"]["tuned"]["state"] == "waiting"
    ask("stop", "s", stages=["tuned"], **where)
    assert ask("branch", "b", **fields)["status"]["stages"]["tuned"]["state"] == "stopped"
    assert standing(project) == "ready"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "not one JSON value"),
        (b"\xff\xfe\xfd", "not one JSON value"),
        (b"[" * 100_000, "not one JSON value"),
        (b"[]", "has to be a JSON object"),
        (b" " * 10_000_001, "larger than 10 MB"),
        ({"action": "status"}, "needs a version"),
        ({"version": True, "action": "status"}, "needs a version"),
        ({"version": 2, "novelty": 1}, "upgrade parsl-campaign on the site"),
        (request("erase"), "action:"),
        (request("run", file="c.yaml"), "run needs key"),
        (request("run", "k"), "run needs file"),
        (request("run", "k", file=["c.yaml"]), "file:"),
        (request("run", "k", file="a\0b"), "NUL"),
        (request("run", "k", file="/nowhere/c.yaml"), "/nowhere/c.yaml"),
        (request("run", "k", file="c.yaml", shell="true"), "shell: there is no such key"),
        (request("run", "k", file="c.yaml", now=True), "run takes no now"),
        (request("status", name="../up"), "name:"),
        (request("status"), "there is no campaign"),
        (request("stop", "k", dir="/nowhere"), "holds no campaign"),
        (request("branch", "k", like="a", branch="b"), "either artifact or landed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(text, cause):
    reply = handler.handle(text if isinstance(text, bytes) else json.dumps(text).encode())
    assert (reply["ok"], reply["code"]) == (False, 2)
    assert cause in reply["error"]


def test_keys_and_paths_are_only_text(project, where, idle, home):
    directory = project.root / "a b; touch mark $(touch mark)"
    assert ask("run", "../../$(touch mark)", **where | {"dir": directory})["dir"] == str(directory)
    assert not list(project.root.rglob("mark"))
    assert len(list((home / ".local/state/campaign/remote/keys").iterdir())) == 1


def test_the_reply_is_all_the_output_even_of_a_noisy_crash():
    script = (
        "import os; from campaign.remote import handler; from campaign.cli.main import main\n"
        "handler._serve = lambda request: (print('noise'), os.system('echo more'), 1 / 0)\n"
        "main()"
    )
    reply, code = deliver(json.dumps(request("status")), (sys.executable, "-c", script, "remote", "handle"))
    assert (code, "ZeroDivisionError" in reply["error"]) == (1, True)
