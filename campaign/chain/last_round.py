"""What a job does for the queue as it leaves. It may be our last process, so it tells of any stall."""

import logging

from campaign.base import clock, liveness
from campaign.chain.expected_repairs import is_repair_expected
from campaign.chain.job_status import scheduler_of
from campaign.chain.reconcile import ReconcileResult, reconcile
from campaign.chain.stalls import is_news, report_stalls
from campaign.chain.takeover import waiting_successors
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign_providers.jobs import MailsAtEnd, SchedulerError

UNANSWERED_SECONDS = 300  # to leave a chain behind while the scheduler does not answer
REFUSED_SECONDS = 60  # the same while it turns jobs down

log = logging.getLogger(__name__)


def last_round(state: State, own: JobSlot) -> bool:
    """Start what has become ready, and withdraw what is not needed any more.

    Returns whether the job should exit with an error, so that the scheduler mails the user.
    """
    state.restore_records()
    began, pause = clock.monotonic(), 2.0
    while True:
        result = reconcile(state, own=own)
        for slot in result.submitted:
            log.info("Queued job %s for %s.", slot.job, slot.stage)
        left = began + _seconds_to_try(state, own, result) - clock.monotonic()
        if left <= 0:
            break
        liveness.tick()
        pause = min(2 * pause, 30)
        clock.sleep(min(pause, left))
    for stage, error in result.errors.items():
        log.warning("Could not queue a job for %s: %s `campaign run --repair` will.", stage, error)
    alarms = report_stalls(state, result.jobs, result.asked_at, own, leaving=True)
    for stage, alarm in alarms.items():
        log.warning("%s needs attention: %s", stage, alarm.reason)
    if not state.version_in(own.intent["revision"], own.stage).stage.notify.mail:
        return False
    unmailed = [stage for stage, alarm in alarms.items() if is_news(state.run, stage, "mail", alarm)]
    if unmailed:
        _ask_for_mail(state, own)
    return bool(unmailed)


def _seconds_to_try(state: State, own: JobSlot, result: ReconcileResult) -> float:
    """Trying on costs allocation, so it is only for when nobody else will, and it may work."""
    if not (result.unanswered or result.errors) or waiting_successors(state, own):
        return 0
    if result.unanswered:
        return UNANSWERED_SECONDS
    others = (
        key for key, job in result.jobs.items() if job.state != "ended" and key != (own.stage, own.number)
    )
    jobless = result.errors.keys() - {stage for stage, _ in others}
    if is_repair_expected(state.run) or all(state.slots(name)[-1].met_full_queue for name in jobless):
        return 0
    slots = (slot for name in state.plans.stages for slot in state.slots(name))
    jobs_can_submit = any(slot.job and slot.intent["claimer"]["link"] for slot in slots)
    return REFUSED_SECONDS if jobs_can_submit else 0


def _ask_for_mail(state: State, own: JobSlot) -> None:
    scheduler = scheduler_of(state.run, own)
    if own.job and isinstance(scheduler, MailsAtEnd):
        try:
            scheduler.mail_at_end(own.job)
        except SchedulerError as error:
            log.warning("The scheduler will send no mail about this: %s", error)
