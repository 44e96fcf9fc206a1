"""Telling the user what has happened, through their command or webhook. No hook can harm the run."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from campaign.base.disk import Record
from campaign.chain.environment import as_argv, standing_environment, workdir
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State

HOOK_SECONDS = 15  # and so the longest that a job outstays its work

_EVENTS = {"done": "finished", "failed": "failed", "rollback": "rollback", "host": "excluded"}
_DETAILS = ("reason", "job", "attempt", "host", "step", "to_step", "outputs", "evidence")


def announce(state: State, declared: StageVersion, kind: str, /, **fields: Any) -> None:
    """Record an event, and call the stage's hooks if it is one that they want."""
    state.record(kind, declared, **fields)
    hooks, event = declared.stage.notify, _EVENTS.get(kind)
    if event not in hooks.on or (kind == "host" and fields["verdict"] != "exclude"):
        return
    subject = f"{fields['host']} is excluded" if kind == "host" else f"{declared.stage.name}: {event}"
    message = {
        "version": 1,
        "event": event,
        "campaign": state.run.name,
        "dir": str(state.run.path),
        "stage": declared.stage.name,
        "time": time.time(),
        "text": f"{state.run.name}: {subject}. {fields.get('reason', '')}".strip(),
        **{key: fields[key] for key in _DETAILS if fields.get(key) is not None},
    }
    for hook, call in ((hooks.command, _run_command), (hooks.webhook, _post)):
        if hook:
            threading.Thread(target=_deliver, args=(call, state, declared, message), daemon=False).start()


def _deliver(call: Any, state: State, declared: StageVersion, message: Record) -> None:
    try:
        call(state, declared, message)
    except Exception as error:  # whatever the hook does, it is only worth a line
        print(f"campaign: the hook for `{message['event']}` failed: {error}", file=sys.stderr)


def _run_command(state: State, declared: StageVersion, message: Record) -> None:
    env = {**os.environ, **standing_environment(state, declared), "CAMPAIGN_EVENT": message["event"]}
    argv, cwd = as_argv(declared.stage.notify.command or ()), workdir(state, declared)
    with subprocess.Popen(argv, cwd=cwd, env=env, stdin=subprocess.PIPE, stdout=2, process_group=0) as hook:
        try:
            hook.communicate(json.dumps(message).encode() + b"\n", timeout=HOOK_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(hook.pid, signal.SIGKILL)
            raise TimeoutError(f"it did not finish in {HOOK_SECONDS} s") from None
    if hook.returncode:
        raise RuntimeError(f"it exited with {hook.returncode}")


def _post(state: State, declared: StageVersion, message: Record) -> None:
    """A socket's timeout holds for each read, so a thread bounds the whole."""
    import urllib.request

    url, errors = os.path.expandvars(declared.stage.notify.webhook or ""), []

    def send() -> None:
        try:
            request = urllib.request.Request(
                url, json.dumps(message).encode(), {"Content-Type": "application/json"}
            )
            urllib.request.urlopen(request, timeout=HOOK_SECONDS).close()
        except Exception as error:
            errors.append(str(error).replace(url, "the webhook"))  # its address is often a secret

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    sender.join(HOOK_SECONDS)
    if errors or sender.is_alive():
        raise RuntimeError(errors[0] if errors else f"it did not answer in {HOOK_SECONDS} s")
