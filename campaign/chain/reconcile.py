"""Bringing the queue in line with the disk: one chain for each stage that is ready, and none for the rest.

Jobs, `run` and `run --repair` all do this, at any time and side by side.
"""

import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from campaign.chain.fanout import declare_runs_per_checkpoint
from campaign.chain.job_status import JobStates, query_jobs
from campaign.chain.notify import announce
from campaign.chain.submit import add_link, update_exclusions, withdraw
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.budget import NoProgressJob, retry_budget_exceeded
from campaign.policy.hosts import excluded_hosts, judge_hosts
from campaign.spec.changes import alters_allocation
from campaign.spec.requests import may_chain
from campaign_providers.jobs import JobInfo

FIRST_RETRY_SECONDS = 10
LONGEST_RETRY_SECONDS = 600

# Reasons for which a job leaves that say nothing against the stage.
_BLAMELESS = ("stopped", "updated", "yielded", "done")


@dataclass
class Report:
    jobs: JobStates
    submitted: list[JobSlot] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by stage: why it lacks a job that it should have
    unanswered: bool = False


def reconcile(
    state: State, names: Iterable[str] | None = None, own: JobSlot | None = None, *, patient: bool = False
) -> Report:
    """`own` is the caller's link, if it is a job. A `patient` caller backs off after failed submissions."""
    state.refresh()
    declare_runs_per_checkpoint(state)
    names = list(state.last_generations if names is None else names)
    chains = {name: state.links(name) for name in names}
    report = Report(query_jobs(state.run, (link for links in chains.values() for link in links), own))
    state.refresh()  # a job that the scheduler calls ended has written all that it will
    tender = _Tender(state, chains, report, own, patient)
    for name in names:
        tender.extend(name)
    state.refresh()  # a stop may have come while we submitted
    if sum(tender.trim(name) for name in names):
        for name in list(report.errors):  # a queue limit may leave room now
            tender.extend(name)
            state.refresh()
            tender.trim(name)
    return report


def is_outdated(state: State, link: JobSlot) -> bool:
    """Whether the link's job is not one that its stage would ask for now."""
    declared = state.declared.get(link.stage)
    if declared is None or declared.generation != link.intent["generation"]:
        return True
    return link.intent["revision"] != declared.revision and alters_allocation(
        state.declared_in(link.intent["revision"], link.stage).stage, declared.stage
    )


class _Tender:
    def __init__(
        self,
        state: State,
        chains: dict[str, list[JobSlot]],
        report: Report,
        own: JobSlot | None,
        patient: bool,
    ) -> None:
        self.state, self.chains, self.report, self.own, self.patient = state, chains, report, own, patient
        self.excluded = excluded_hosts(judge_hosts(state.history, state.orders, time.time()))
        self.may_submit = own is None or may_chain(state.declared_in(own.intent["revision"], own.stage).stage)
        self.withdrawn: set[tuple[str, int]] = set()

    def info(self, link: JobSlot) -> JobInfo:
        return self.report.jobs[link.stage, link.number]

    def is_working(self, link: JobSlot) -> bool:
        left = link.number in self.state.history.stages[link.stage].departures
        return link.fate == "started" and self.info(link).state != "ended" and not left

    def is_waiting(self, link: JobSlot) -> bool:
        return link.fate is None and self.info(link).state != "ended"

    def drop(self, link: JobSlot) -> bool:
        key = (link.stage, link.number)
        if key in self.withdrawn or link.fate == "started" or self.info(link).state == "ended":
            return False
        if self.own and self.own.folder == link.folder:
            return False
        self.withdrawn.add(key)
        return withdraw(self.state.run, link)

    def trim(self, name: str) -> int:
        """Withdraw the jobs that are not wanted, the last first, since removing one releases the next."""
        ready = self.state.standing(name).state == "ready"
        for link in self.chains[name]:
            link.refresh()
        return sum(self.drop(link) for link in reversed(self.chains[name]) if link.fate or not ready)

    def extend(self, name: str) -> None:
        state, links = self.state, self.chains[name]
        self.report.errors.pop(name, None)
        if state.standing(name).state != "ready":
            return
        declared = state.declared[name]
        working = any(map(self.is_working, links))
        self.drop_useless(links, working)
        if reason := retry_budget_exceeded(self.barren_jobs(declared), declared.stage):
            announce(state, declared, "failed", reason=reason)
            return
        if any(self.info(link).state == "unknown" and link.fate != "withdrawn" for link in links):
            self.report.unanswered = True
            return
        waiting = [link for link in links if self.is_waiting(link)]
        for link in waiting:
            update_exclusions(state, link, self.excluded)
        for _ in range(self.wanted(declared, working) - len(waiting)):
            if not self.submit(declared, alone=not working and not waiting):
                break

    def drop_useless(self, links: list[JobSlot], working: bool) -> None:
        """Jobs of an older shape, and the chain's next job if it can never start."""
        waiting = [link for link in links if self.is_waiting(link)]
        if waiting and not working and self.info(waiting[0]).stuck and not self.info(waiting[0]).held:
            waiting[0].seal("lost", reason=f"it could never start ({self.info(waiting[0]).reason}).")
        elif not any(is_outdated(self.state, link) for link in waiting):
            return
        for link in reversed(waiting):
            self.drop(link)

    def wanted(self, declared: StageVersion, working: bool) -> int:
        """How many jobs should be waiting in the queue."""
        if not self.may_submit:
            return 0
        ahead = 0 if self.own else declared.stage.ahead
        return max(ahead, int(may_chain(declared.stage))) if working else 1 + ahead

    def submit(self, declared: StageVersion, alone: bool) -> bool:
        name = declared.stage.name
        links = self.chains[name]
        live = [link for link in links if link.fate in (None, "started") and self.info(link).state != "ended"]
        if (live and live[-1].job is None) or (self.patient and self.too_soon(links)):
            return False
        after = (
            live[-1].job if live and live[-1].intent["scheduler"] == declared.stage.site.scheduler else None
        )
        if live and after is None:
            return False  # the stage has moved to another scheduler, which cannot wait for this one
        link = add_link(self.state, declared, len(links) + 1, after, self.excluded, self.own)
        if link is None:
            return False
        links.append(link)
        kind = (link.submission or {}).get("kind")
        known = JobInfo(
            link.job or "", "queued" if link.job else "unknown" if kind == "unanswered" else "ended"
        )
        self.report.jobs[name, link.number] = known
        if link.error is None:
            self.report.submitted.append(link)
            return True
        self.report.errors[name] = link.error
        self.report.unanswered |= kind == "unanswered"
        # What a compute node is refused, a login node may be granted, so only the latter's refusal is final.
        if kind == "refused" and alone and not live and self.own is None:
            announce(self.state, declared, "failed", reason=f"The scheduler refused its job: {link.error}")
        return False

    def too_soon(self, links: list[JobSlot]) -> bool:
        failures = []
        for link in reversed(links):
            if not link.error:
                break
            if link.intent["claimer"]["host"] == socket.gethostname():
                failures.append(link.intent["time"])
        delay = min(LONGEST_RETRY_SECONDS, FIRST_RETRY_SECONDS * 2 ** min(len(failures) - 1, 10))
        return bool(failures) and time.time() - failures[0] < delay

    def barren_jobs(self, declared: StageVersion) -> list[NoProgressJob]:
        state, name = self.state, declared.stage.name
        since, continued = state.generation(declared).progress_link, state.orders.number("continue", name)
        barren = []
        for link in self.chains[name][since:]:
            left = state.history.stages[name].departures.get(link.number, {})
            if (
                link.intent["generation"] == declared.generation
                and {**link.intent, **(link.outcome or {})}["order"] >= continued
                and (link.fate == "lost" or (link.fate == "started" and not self.is_working(link)))
                and left.get("kind") not in _BLAMELESS
            ):
                timed_out = "walltime" in (left.get("kind"), self.info(link).ending)
                barren.append(NoProgressJob(timed_out, left.get("reason") or self.epitaph(link)))
        return barren

    def epitaph(self, link: JobSlot) -> str:
        """Why a job that left no word of its own has ended."""
        if reason := (link.outcome or {}).get("reason"):
            return str(reason)
        info = self.info(link)
        said = f"job {link.job} ended ({info.ending or info.reason or 'the scheduler does not say why'})"
        try:
            with open(self.state.run.scheduler_log(link.stage, link.number), "rb") as log:
                log.seek(max(0, log.seek(0, 2) - 300))
                last = log.read().decode(errors="replace").strip().splitlines()[-1]
        except (OSError, IndexError):
            return f"{said}."
        return f'{said} with "{last}".'
