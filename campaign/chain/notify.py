"""Telling the user what has happened, through their command or webhook. No hook can harm the run."""

import contextlib
import functools
import json
import logging
import os
import signal
import subprocess
from collections.abc import Callable

from campaign.base import clock
from campaign.base.disk import Record
from campaign.base.storage import optional
from campaign.chain.environment import as_argv, shared_workdir, stage_environment
from campaign.journal import events
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.node.threads import start_thread
from campaign.spec.stage import Notify

HOOK_SECONDS = 15  # and so the longest that a job outstays its work

# Whoever wants to hear of the second also hears of the first.
_ALSO_SENT_WITH = {"stalled": "failed", "accepted": "rollback"}
_DETAILS = (
    "reason",
    "job",
    "attempt",
    "host",
    "step",
    "to_step",
    "skip",
    "outputs",
    "evidence",
    "warning",
    "topic",
)

log = logging.getLogger(__name__)

Hook = Callable[[RunDir, StageVersion, Record], None]


def announce(state: State, version: StageVersion, event: events.Event) -> None:
    """Record an event, and notify the user if it is of a kind that they want."""
    state.record(version, event)
    if name := _notification_for(event):
        stored = events.encode(event)
        notify(
            state.run, version, name, {key: stored[key] for key in _DETAILS if stored.get(key) is not None}
        )


def _notification_for(event: events.Event) -> str | None:
    match event:
        case events.StageDone():
            return "finished"
        case events.StageFailure():
            return "failed"
        case events.RollbackOrdered():
            return "rollback"
        case events.StageWarning(reason=reason) if reason:
            return "warning"
        case events.HostIncident(verdict="exclude"):
            return "excluded"
    return None


def notify(run: RunDir, version: StageVersion, name: str, details: Record) -> None:
    """Call the stage's hooks in the background, if they want this event. It needs no storage."""
    hooks = version.stage.notify
    wants_all = set(hooks.on) >= set(Notify().on)  # a stage stores the default as a list of names
    if not (wants_all or name in hooks.on or _ALSO_SENT_WITH.get(name) in hooks.on):
        return
    subject = f"{details['host']} is excluded" if name == "excluded" else f"{version.stage.name}: {name}"
    message = {
        "version": 1,
        "event": name,
        "campaign": run.name,
        "dir": str(run.path),
        "stage": version.stage.name,
        "time": clock.now(),
        "text": f"{run.name}: {subject}. {details.get('reason') or details.get('warning', '')}".strip(),
        **details,
    }
    for wanted, hook in ((hooks.command, _run_command), (hooks.webhook, _call_webhook)):
        if wanted:
            start_thread(
                "notification", functools.partial(_deliver, hook, run, version, message), daemon=False
            )


def _deliver(hook: Hook, run: RunDir, version: StageVersion, message: Record) -> None:
    try:
        hook(run, version, message)
    except Exception as error:  # whatever the hook does, it is only worth a line
        log.warning("The hook for `%s` failed: %s", message["event"], error)


def _run_command(run: RunDir, version: StageVersion, message: Record) -> None:
    env, cwd = {**os.environ, **version.stage.env}, os.sep  # for when the storage is what has failed
    with optional("run the hook in the stage's folder"):
        env |= stage_environment(run, version)
        os.listdir(shared_workdir(run, version))
        cwd = str(shared_workdir(run, version))
    env["CAMPAIGN_EVENT"] = message["event"]
    argv = as_argv(version.stage.notify.command or ())
    with subprocess.Popen(argv, cwd=cwd, env=env, stdin=subprocess.PIPE, stdout=2, process_group=0) as hook:
        try:
            hook.communicate(json.dumps(message).encode() + b"\n", timeout=HOOK_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(hook.pid, signal.SIGKILL)
            raise TimeoutError(f"it did not finish in {HOOK_SECONDS} s") from None
    if hook.returncode:
        raise RuntimeError(f"it exited with {hook.returncode}")


def _call_webhook(run: RunDir, version: StageVersion, message: Record) -> None:
    """A socket's timeout holds for each read, so a thread bounds the whole."""
    import urllib.request

    url, errors = os.path.expandvars(version.stage.notify.webhook or ""), []

    def send() -> None:
        try:
            request = urllib.request.Request(
                url, json.dumps(message).encode(), {"Content-Type": "application/json"}
            )
            urllib.request.urlopen(request, timeout=HOOK_SECONDS).close()
        except Exception as error:
            errors.append(str(error).replace(url, "the webhook"))  # its address is often a secret

    sender = start_thread("webhook", send)
    sender.join(HOOK_SECONDS)
    if errors or sender.is_alive():
        raise RuntimeError(errors[0] if errors else f"it did not answer in {HOOK_SECONDS} s")
