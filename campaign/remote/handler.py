"""The site's end of a call: one request in, one reply out. It needs no Globus package."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from campaign.base.disk import Record
from campaign.base.errors import CampaignError
from campaign.chain.reconcile import reconcile
from campaign.journal.state import State
from campaign.remote import actions, site_paths
from campaign.remote.idempotency import IdempotencyKey
from campaign.remote.protocol import Request, decode, reply, validate
from campaign.remote.transfers import advance_transfers
from campaign.report.status import ask_and_report, current_status, describe

_ACTIONS = {"run": actions.run, "stop": actions.stop, "branch": actions.add_branch}
_CREDENTIAL = re.compile(r"(GLOBUS|FUNCX)_.*(SECRET|TOKEN).*")


def handle(raw: bytes) -> Record:
    """Answer one request. It never raises, since the caller sees nothing but the reply."""
    echo = {}
    try:
        request = validate(decode(raw))
        echo = {"key": request.key, "action": request.action}
        return _serve(request) | echo
    except CampaignError as error:
        return reply(str(error), error.exit_code, **echo)
    except OSError as error:
        return reply(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1, **echo)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return reply(f"the site's campaign crashed: {type(error).__name__}: {error}", 1, **echo)


def _serve(request: Request) -> Record:
    key = IdempotencyKey(request)
    if not request.changes_something:
        state = site_paths.open_campaign(site_paths.run_directory(request))
        if request.action == "status":
            return _answer(request, describe(state, ask_and_report(state)), [])
        return _answer(request, *_reconcile(state, repair=True))
    is_duplicate = not key.take(lambda: actions.read_baseline(request))
    if result := key.result:
        status = current_status(site_paths.open_campaign(Path(result["dir"])))
        return _answer(request, status, ["This request was carried out before."], duplicate=True)
    with _without_credentials():
        state, lines = _ACTIONS[request.action](request, key)
    if request.action == "stop":
        status, error = current_status(state), None
    else:
        status, news, error = _reconcile(state)
        lines += news
        error = error or _failure(status, request.branch)
    if error is None:
        key.finish({"dir": str(state.run.path)})
    return _answer(request, status, lines, error, is_duplicate)


def _reconcile(state: State, repair: bool = False) -> tuple[Record, list[str], str | None]:
    """Advance transfers and queue missing jobs. Returns the status, lines for the user, and any error."""
    lines = advance_transfers(state)
    with _without_credentials():
        report = reconcile(state, repair=repair)
    lines += [f"Queued job {slot.job} for {slot.stage}." for slot in report.submitted]
    refusals = {stage: f"could not queue a job for {stage}: {why}" for stage, why in report.errors.items()}
    status = describe(state, report.jobs)
    # A stage that runs has only been refused its successor, which its own job asks for again.
    jobless = [
        line for stage, line in refusals.items() if status["stages"][stage]["state"] in ("waiting", "failed")
    ]
    return (
        status,
        lines + [line for line in refusals.values() if line not in jobless],
        "; ".join(jobless) or None,
    )


def _failure(status: Record, branch: str | None) -> str | None:
    """Why what was asked for cannot go on, if it cannot."""
    if not branch and status["state"] != "failed":
        return None
    names = [branch] if branch else list(status["stages"])
    failed = [name for name in names if status["stages"][name]["state"] == "failed"]
    return f"{failed[0]} has failed: {status['stages'][failed[0]]['reason']}" if failed else None


def _answer(
    request: Request, status: Record, lines: list[str], error: str | None = None, duplicate: bool = False
) -> Record:
    return reply(
        error,
        code=int(error is not None),
        duplicate=duplicate,
        messages=lines,
        **{key: status[key] for key in ("name", "dir", "state")},
        transferring=any(stage["state"] == "transferring" for stage in status["stages"].values()),
        **({} if request.brief else {"status": status}),
    )


@contextlib.contextmanager
def _without_credentials() -> Iterator[None]:
    """Hide Globus secrets for a while: jobs inherit the environment in which they are submitted."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if _CREDENTIAL.fullmatch(name)}
    try:
        yield
    finally:
        os.environ.update(hidden)
