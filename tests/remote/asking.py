"""Requests as a site gets them."""

import json
import subprocess

from campaign.remote.handler import handle
from tests.support.campaigns import CAMPAIGN

HANDLE = (*CAMPAIGN, "remote", "handle")


def request(action, key=None, **fields):
    return {"version": 1, "action": action, **({"key": key} if key else {}), **fields}


def ask(action, key=None, **fields):
    """In this process, which is quicker."""
    return handle(json.dumps(request(action, key, **fields), default=str).encode())


def deliver(text, command=HANDLE):
    """The reply, which has to be all of the output, and the exit code."""
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    return json.loads(done.stdout), done.returncode


def first_jobs(project, stage="train"):
    """Jobs that start a chain. Successors are queued by jobs, and name theirs."""
    return [
        link for link in project.state().slots(stage) if link.job and not link.intent["claimer"].get("link")
    ]
