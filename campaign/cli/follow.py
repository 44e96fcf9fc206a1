"""An attached `run`: a live table on a terminal, plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import typer

from campaign.base.disk import Record
from campaign.chain.reconcile import reconcile
from campaign.cli.printing import say
from campaign.cli.view import attempt_line, attention_lines, progress_text, stage_table
from campaign.journal.state import State
from campaign.report.status import SETTLED, current_status, describe

REFRESH_SECONDS = 0.5
PROGRESS_LINE_SECONDS = 10
DRAIN_SECONDS = 30
BETWEEN_JOBS_SECONDS = 3  # a stage that has a job again by then is not reported as waiting


def follow(state: State, status: Record, as_json: bool) -> Record:
    """Returns once the campaign has settled and its jobs have left the queue."""
    try:
        with _display(state, status, as_json) as show:
            while status["state"] not in SETTLED:
                status = _until_stages_end(state, show)
        return _drain(state)
    except KeyboardInterrupt:
        say(f"Detached; the campaign goes on. To end it: campaign stop --dir {state.run.path}", as_json)
        raise typer.Exit(130) from None


def _until_stages_end(state: State, show: Callable[[Record], None]) -> Record:
    from campaign.workflow.attach import attached

    with attached(state.run) as (observer, futures):
        while True:
            ended = all(future.done() for future in futures.values())
            state.refresh()
            status = describe(state, observer.jobs)
            show(status)
            if ended:
                return status
            time.sleep(REFRESH_SECONDS)


def _drain(state: State) -> Record:
    """Wait for the queue to empty: the last job is still cancelling its successor when its outputs appear."""
    give_up, pause = time.monotonic() + DRAIN_SECONDS, 0.1
    while time.monotonic() < give_up:
        if all(job.state in ("ended", "unknown") for job in reconcile(state, patient=True).jobs.values()):
            break
        pause = min(2 * pause, 5)
        time.sleep(pause)
    return current_status(state)


@contextlib.contextmanager
def _display(state: State, first: Record, as_json: bool) -> Iterator[Callable[[Record], None]]:
    if as_json or not sys.stdout.isatty():
        yield _ChangePrinter(state, first, lambda line: say(line, as_json), every_change=True).show
        return
    from rich.live import Live

    with Live(stage_table(first), auto_refresh=False, transient=True) as live:
        incidents = _ChangePrinter(state, first, say, every_change=False)

        def show(status: Record) -> None:
            incidents.show(status)
            live.update(stage_table(status), refresh=True)

        yield show


class _ChangePrinter:
    """Prints each attempt's end, alarm and warning once; with `every_change`, states and progress too."""

    def __init__(
        self, state: State, first: Record, say_line: Callable[[str], None], every_change: bool
    ) -> None:
        self._state, self._say, self._every_change = state, say_line, every_change
        self._printed_attempts = {
            (name, a["number"])
            for name, stage in first["stages"].items()
            for a in stage["attempts"]
            if a["action"]
        }
        self._warned: set[str] = set()
        self._attention: list[str] = []
        self._last: dict[str, tuple[object, str, float]] = {}
        self._seen: dict[str, tuple[tuple[str, str], float]] = {}

    def show(self, status: Record) -> None:
        for name, stage in status["stages"].items():
            for attempt in stage["attempts"]:
                if (
                    attempt["action"] not in (None, "finish")
                    and (name, attempt["number"]) not in self._printed_attempts
                ):
                    self._printed_attempts.add((name, attempt["number"]))
                    self._say(f"{time.strftime('%H:%M:%S')} {name}: {attempt_line(attempt)}")
            if self._every_change:
                self._show_stage(name, stage)
        earlier, self._attention = self._attention, attention_lines(status)
        for line in self._attention:
            if line not in earlier and status["state"] not in SETTLED:
                self._say(f"{time.strftime('%H:%M:%S')} {line}")
        for warning in status["warnings"]:
            if warning not in self._warned:
                self._warned.add(warning)
                self._say(f"{time.strftime('%H:%M:%S')} warning: {warning}")

    def _show_stage(self, name: str, stage: Record) -> None:
        current, progress = (stage["state"], stage["reason"]), progress_text(stage)
        printed, old_progress, when = self._last.get(name, (None, "", 0))
        earlier, since = self._seen.get(name, (None, 0))
        if current != earlier:
            since = time.monotonic()
            self._seen[name] = (current, since)
        is_between_jobs = stage["state"] == "waiting" and self._state.status(name).state == "ready"
        if is_between_jobs and time.monotonic() - since < BETWEEN_JOBS_SECONDS:
            return
        due = progress != old_progress and (
            not old_progress or time.monotonic() - when > PROGRESS_LINE_SECONDS
        )
        if current != printed or (due and stage["state"] == "running"):
            self._last[name] = (current, progress, time.monotonic())
            words = ", ".join(filter(None, (stage["state"], progress)))
            self._say(f"{time.strftime('%H:%M:%S')} {name}: {words}. {stage['reason']}".strip())
