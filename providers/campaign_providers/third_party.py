"""Keeps a fault in another package's scheduler client from ending a job or a chain."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from campaign_providers.jobs import (
    Allocation,
    JobInfo,
    JobRequest,
    Refused,
    Scheduler,
    SchedulerError,
    Unanswered,
)

log = logging.getLogger(__name__)


class ThirdPartyScheduler:
    """Passes each call on. An exception outside the contract becomes `Unanswered`, and names the plugin.

    Callers already take the safe way on silence: they look for a job before they submit it again, and never
    take it for ended.
    """

    def __init__(self, name: str, client: Scheduler) -> None:
        self._name = name
        self._client = client

    def script(self, request: JobRequest) -> str:
        with self._reporting("script", Refused):  # it asks no cluster, so nothing was done
            return self._client.script(request)

    def submit(self, request: JobRequest) -> str:
        with self._reporting("submit"):
            job = self._client.submit(request)
            if not isinstance(job, str) or not job:
                raise TypeError(f"a job's id has to be text, not {job!r}")
            return job

    def status(self, ids: Sequence[str]) -> dict[str, JobInfo]:
        try:
            with self._reporting("status"):
                answers = dict(self._client.status(ids))
            reason = f"the scheduler {self._name} left it out of its reply"
        except SchedulerError as error:
            answers, reason = {}, str(error)
        return {job: answers.get(job) or JobInfo(job, "unknown", reason=reason) for job in ids}

    def find(self, name: str) -> list[JobInfo]:
        with self._reporting("find"):
            return list(self._client.find(name))

    def cancel(self, job: str, name: str) -> None:
        with self._reporting("cancel"):
            self._client.cancel(job, name)

    def exclude(self, job: str, request: JobRequest) -> None:
        with self._reporting("exclude"):
            self._client.exclude(job, request)

    def release(self, job: str) -> None:
        with self._reporting("release"):
            self._client.release(job)

    def allocation(self) -> Allocation | None:
        with self._reporting("allocation"):
            return self._client.allocation()

    @contextlib.contextmanager
    def _reporting(self, call: str, kind: type[SchedulerError] = Unanswered) -> Iterator[None]:
        try:
            yield
        except SchedulerError:
            raise
        except Exception as error:
            message = f"the scheduler {self._name} failed in {call}(): {type(error).__name__}: {error}"
            log.debug(message, exc_info=True)
            raise kind(message) from error
