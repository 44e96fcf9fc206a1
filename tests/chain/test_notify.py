"""Hooks get JSON, and cannot harm the run."""

import http.server
import json
import threading

from campaign.chain import notify
from campaign.journal.events import StageFailure, StageWarning
from tests.support.campaigns import toy


def test_a_command_and_a_webhook_hear_of_each_kind_of_event(project):
    posted = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(500)

    stages = {
        "train": toy("--fault nan:13", spares=1, probe="[ $CAMPAIGN_HOST != node1 ]"),
        "broken": {"command": "exit 3", "limits": {"repeats": 1}, "notify": {"on": ["failed"]}},
    }
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.use({"HOOK": f"http://127.0.0.1:{server.server_port}/secret", "no_proxy": "*"})
        project.write(stages, notify={"command": f"cat >> {project.root}/told; exit 1", "webhook": "$HOOK"})
        status = project.run(code=1)
        server.shutdown()
    told = [json.loads(line) for line in (project.root / "told").read_text().splitlines()]
    events = {message["event"]: message for message in told}
    assert sorted(told, key=lambda message: message["time"]) == sorted(
        posted, key=lambda message: message["time"]
    )
    assert (len(told), events["excluded"]["host"], events["rollback"]["to_step"]) == (4, "node1", 12)
    assert events["finished"]["outputs"] == status["stages"]["train"]["outputs"]
    assert "exited with code 3" in events["failed"]["reason"]
    assert "secret" not in project.notes()


def test_a_hook_that_hangs_holds_nothing_up_and_is_ended(project, monkeypatch, caplog):
    project.write({"train": toy("--steps 1", notify={"command": "sleep 600", "on": ["failed"]})})
    project.run()
    monkeypatch.setattr(notify, "HOOK_SECONDS", 0.5)
    state, has_returned, run_command = project.state(), threading.Event(), notify._run_command

    def once_announced(*arguments):
        assert has_returned.wait(90), "the caller was held up"
        run_command(*arguments)

    monkeypatch.setattr(notify, "_run_command", once_announced)
    notify.announce(state, state.plans.stages["train"], StageFailure(reason="x"))
    has_returned.set()
    project.wait(lambda: "did not finish" in caplog.text, "the hook's time to run out")
    project.wait(lambda: not project.processes(), "the hook to end")


def test_a_hook_for_failures_alone_gets_no_warning(project):
    told = project.root / "told"
    hooks = {"all": {}, "failures": {"on": ["failed"]}, "warnings": {"on": ["warning"]}}
    command = f"echo $CAMPAIGN_STAGE $CAMPAIGN_EVENT >> {told}"
    project.write(
        {name: {"command": "true", "notify": {"command": command, **on}} for name, on in hooks.items()}
    )
    project.run()
    state, before = project.state(), set(threading.enumerate())
    for version in state.plans.stages.values():
        notify.announce(state, version, StageWarning(topic="steps", reason="x"))
    for delivery in set(threading.enumerate()) - before:
        delivery.join()
    assert sorted(told.read_text().splitlines()) == ["all finished", "all warning", "warnings warning"]
