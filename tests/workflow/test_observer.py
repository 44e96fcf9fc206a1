"""No error on the observer's threads leaves a future unresolved."""

import collections
import errno
import logging
import sys
from types import SimpleNamespace

import pytest

from campaign.node import threads
from campaign.workflow import observer
from tests.support.waiting import wait_for


class DoneStages:
    """A state in which every stage is done, once the errors that are queued for it have been raised."""

    plans = SimpleNamespace(stages={})

    def __init__(self):
        self.errors = {}

    def refresh(self):
        self._raise_next("refresh")

    def status(self, stage):
        self._raise_next(stage)
        return SimpleNamespace(can_go_on=False, state="done", reason="")

    def _raise_next(self, name):
        if self.errors.get(name):
            raise self.errors[name].pop()


@pytest.fixture
def watching(monkeypatch):
    monkeypatch.setattr(observer, "DISK_SECONDS", 0.001)
    monkeypatch.setattr(observer, "result_of", lambda state, stage, output: stage)
    watching = observer.Observer(DoneStages())
    yield watching
    watching.close()


@pytest.mark.parametrize("where", ["refresh", "a"])
@pytest.mark.parametrize("errors", [[KeyError("once")], [OSError(errno.EIO, "outage")] * 100])
def test_an_error_that_passes_costs_no_future(watching, caplog, where, errors):
    caplog.set_level(logging.DEBUG, "campaign")
    watching.state.errors[where] = list(errors)
    assert watching.future("a", None).result(30) == "a"
    wait_for(lambda: errors[0].args[-1] in caplog.text)


@pytest.mark.parametrize("error", [KeyError("a bug"), PermissionError(errno.EACCES, "Permission denied")])
def test_an_error_that_lasts_fails_its_future_and_no_other(watching, error):
    watching.state.errors["a"] = [error] * 10_000
    broken, other = watching.future("a", None), watching.future("b", None)
    assert broken.exception(30) is error
    assert other.result(30) == "b"


def test_closing_survives_a_thread_that_logs_the_last_failure_first(watching, monkeypatch, caplog):
    class TakenMeanwhile(collections.deque):
        def __bool__(self):
            return True

    monkeypatch.setattr(threads, "_failures", TakenMeanwhile([("taken", False, KeyError("the last"))]))
    watching.close()
    assert "The taken thread failed, and has ended: KeyError('the last')" in caplog.text


def test_a_callback_that_exits_does_not_end_the_thread(watching):
    watching.state.errors["a"] = [OSError(errno.EIO, "outage")] * 1_000_000
    first = watching.future("a", None)
    first.add_done_callback(lambda _: sys.exit(1))
    watching.state.errors.clear()
    assert first.result(30) == "a"
    assert watching.future("b", None).result(30) == "b"
