"""Telling the user what has happened, through their command or webhook. No hook can harm the run."""

import contextlib
import functools
import json
import logging
import os
import signal
import socket
import string
import subprocess
from collections.abc import Callable
from pathlib import Path

from campaign.base import clock
from campaign.base.disk import Record, make_folder, write_record
from campaign.base.storage import optional
from campaign.chain.environment import as_argv, shared_workdir, stage_environment
from campaign.chain.hook_environment import missing_variables, with_frozen_path
from campaign.journal import events
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.node.threads import start_thread
from campaign.spec.stage import Notify

HOOK_SECONDS = 15  # and so the longest that a job outstays its work

# Whoever wants to hear of the second also hears of the first.
_ALSO_SENT_WITH = {"stalled": "failed", "budget": "failed", "accepted": "rollback"}
_NEED_A_PERSON = ("failed", "budget")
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
    if hooks := hooks_for(version, name):
        message = message_for(run, version, name, details)
        for key, hook in hooks.items():
            on_result = functools.partial(_note_delivery, unheard_mark(run, version, name, key))
            send_in_background(hook, run, version, message, on_result if name in _NEED_A_PERSON else None)


def unheard_mark(run: RunDir, version: StageVersion, event: str, hook: str) -> Path:
    """Names the host from which the hook failed to hear of the stage's last such event, if it did."""
    return run.stalls / version.stage.name / f"unheard-{event}-{hook}.json"


def _note_delivery(mark: Path, sent: bool) -> None:
    with optional("record whether the hook was reached"):
        if sent:
            mark.unlink(missing_ok=True)
        else:
            make_folder(mark.parent)
            write_record(mark, {"host": socket.gethostname()})


def hooks_for(version: StageVersion, name: str) -> dict[str, Hook]:
    """Those of the stage's hooks that want this event, by their keys."""
    hooks = version.stage.notify
    wants_all = set(hooks.on) >= set(Notify().on)  # a stage stores the default as a list of names
    if not (wants_all or name in hooks.on or _ALSO_SENT_WITH.get(name) in hooks.on):
        return {}
    known = (("command", hooks.command, _run_command), ("webhook", hooks.webhook, _call_webhook))
    return {key: hook for key, given, hook in known if given}


def message_for(run: RunDir, version: StageVersion, name: str, details: Record) -> Record:
    subject = f"{details['host']} is excluded" if name == "excluded" else f"{version.stage.name}: {name}"
    return {
        "version": 1,
        "event": name,
        "campaign": run.name,
        "dir": str(run.path),
        "stage": version.stage.name,
        "time": clock.now(),
        "text": f"{run.name}: {subject}. {details.get('reason') or details.get('warning', '')}".strip(),
        **details,
    }


def send_in_background(
    hook: Hook,
    run: RunDir,
    version: StageVersion,
    message: Record,
    on_result: Callable[[bool], None] | None = None,
) -> None:
    """The process does not exit before the hook has ended."""

    def deliver() -> None:
        try:
            hook(run, version, message)
        except Exception as error:  # whatever the hook does, it is only worth a line
            log.warning("The hook for `%s` failed: %s", message["event"], error)
            sent = False
        else:
            sent = True
        if on_result:
            on_result(sent)

    start_thread("notification", deliver, daemon=False)


def _run_command(run: RunDir, version: StageVersion, message: Record) -> None:
    env, cwd = {**os.environ, **version.stage.env}, os.sep  # for when the storage is what has failed
    with optional("run the hook in the stage's folder"):
        env |= stage_environment(run, version)
        os.listdir(shared_workdir(run, version))
        cwd = str(shared_workdir(run, version))
    env = missing_variables(version) | env
    env["PATH"] = with_frozen_path(env.get("PATH", os.defpath), version)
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
    if "$" in url:
        url = string.Template(url).safe_substitute(missing_variables(version))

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
