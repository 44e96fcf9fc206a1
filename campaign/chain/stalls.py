"""Sends `stalled` once for each episode in which a stage needs a person, whichever process sees it first.

Everything is a claim under `stalls/STAGE/`, so of any number of processes exactly one acts:

    000001/                      an episode
    000001/over/                 somebody has seen the stage well again
    000001/command/000001/       one try to tell one hook; likewise `webhook`, `mail`, and a repair's `output`
    000001/command/000001/result/    whether it got through

A try that failed, or whose process died, is followed by another. A process that cannot write here sends
nothing, since it could not keep the next from sending the same.
"""

import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path

from campaign.base import clock
from campaign.base.disk import Numbered, Record, claim, read_claim, read_record
from campaign.base.errors import CampaignError
from campaign.base.files import exists, names_in
from campaign.base.storage import optional, without_waiting
from campaign.chain.attention import alarms_in, assess_stages
from campaign.chain.job_status import JobStates, may_be_alive, this_process
from campaign.chain.notify import HOOK_SECONDS, hooks_for, message_for, send_in_background, unheard_mark
from campaign.chain.unanswered import note_unanswered
from campaign.journal.layout import RunDir
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.attention import Alarm, Calm

ABANDONED_SECONDS = 8 * HOOK_SECONDS  # after which a try with no result is taken to have died
FIRST_PAUSE_SECONDS = 60  # after a host's second failed try; it doubles with each further one
LONGEST_PAUSE_SECONDS = 24 * 3600

log = logging.getLogger(__name__)


def report_stalls(
    state: State, jobs: JobStates, asked_at: float, own: JobSlot | None = None, *, leaving: bool = False
) -> dict[str, Alarm]:
    """Tell of each new alarm, end the episodes of stages that are well, and return all alarms.

    `jobs` is what the scheduler said at `asked_at`. `own` is the caller's slot, if it is a job.
    """
    if own is None:  # a compute node may never be answered
        note_unanswered(state.run, jobs)
    findings = assess_stages(state, jobs, own if leaving else None)
    if alarms_in(findings):  # a stop, or the stage's end, may have come while the chains were read
        state.refresh()
        findings = assess_stages(state, jobs, own if leaving else None)
    alarms, stages = alarms_in(findings), state.plans.stages
    for name in alarms.keys() & stages.keys():
        tell_once(state.run, stages[name], alarms[name], own.job if own else None, is_last_word=leaving)
    with optional("note which stages are well again"):
        for name in names_in(state.run.stalls):
            if findings.get(name) is Calm.WELL:
                _end_episode(Numbered(state.run.stalls / name), asked_at)
    return alarms


def report_stalls_as_reader(state: State, jobs: JobStates, asked_at: float) -> None:
    """For `status`. Looking at somebody else's campaign, or at a copy, must not run its hooks."""
    run = state.run
    last_slots = [slot for name in state.plans.stages for slot in state.slots(name)[-1:]]
    is_copy = bool(last_slots) and all(run.is_copy_of(Path(slot.intent["run"])) for slot in last_slots)
    with optional("tell of stalls"):
        if not is_copy and run.plans.path(state.plans.revision).stat().st_uid == os.getuid():
            report_stalls(state, jobs, asked_at)


def tell_once(
    run: RunDir, version: StageVersion, alarm: Alarm, job: str | None = None, *, is_last_word: bool = False
) -> None:
    """Call the hooks that have not heard of this episode.

    A job's `is_last_word` is sent even if that cannot be recorded, since nobody else may be left.
    """
    announced = hooks_for(version, alarm.announced_as) if alarm.announced_as else {}
    details = {"reason": alarm.reason, **({"job": job} if job else {})}
    for name, hook in hooks_for(version, "stalled").items():
        if name in announced and not _has_missed(unheard_mark(run, version, alarm.announced_as or "", name)):
            continue
        try:
            record_result = _claim_try(run, version.stage.name, name, alarm)
        except (OSError, CampaignError) as error:
            log.debug("Cannot record that `stalled` is sent: %s", error)
            if is_last_word:
                send_in_background(hook, run, version, message_for(run, version, "stalled", details))
            continue
        if record_result:
            send_in_background(
                hook, run, version, message_for(run, version, "stalled", details), record_result
            )


def _has_missed(mark: Path) -> bool:
    """Whether it failed on another host, which may lack a network. Here it would only fail again."""
    try:
        record = read_record(mark)
    except (OSError, CampaignError) as error:
        log.debug("Cannot tell whether a hook was reached: %s", error)
        return False
    return record is not None and record.get("host") != socket.gethostname()


def is_news(run: RunDir, stage: str, channel: str, alarm: Alarm) -> bool:
    """True once for each episode and channel. For channels that give no receipt, such as cron's mail."""
    try:
        record_result = _claim_try(run, stage, channel, alarm)
    except (OSError, CampaignError) as error:
        log.debug("Cannot record that the alarm is passed on: %s", error)
        return True
    if record_result:
        record_result(True)
    return record_result is not None


def _claim_try(run: RunDir, stage: str, channel: str, alarm: Alarm) -> Callable[[bool], None] | None:
    """If it falls to this process to tell the channel now: what records whether that worked."""
    with without_waiting():
        tries = Numbered(_open_episode(Numbered(run.stalls / stage), alarm) / channel)
        last = tries.last()
        if not _is_due(tries, last) or not tries.claim(last + 1, {**this_process(), "time": clock.now()}):
            return None

    def record_result(sent: bool) -> None:
        with optional("record that `stalled` was sent"):
            claim(tries.path(last + 1) / "result", {"sent": sent})

    return record_result


def _open_episode(episodes: Numbered, alarm: Alarm) -> Path:
    last = episodes.last()
    if last and exists(episodes.path(last)) and not exists(episodes.path(last) / "over"):
        return episodes.path(last)
    episodes.claim(last + 1, {"time": clock.now(), "reason": alarm.reason})  # or another process just has
    return episodes.path(last + 1)


def _end_episode(episodes: Numbered, asked_at: float) -> None:
    """One that began after the scheduler was asked rests on newer knowledge, and stays."""
    folder = episodes.path(episodes.last())
    if exists(folder) and not exists(folder / "over") and _read(folder).get("time", 0) <= asked_at:
        claim(folder / "over", {"time": clock.now()})


def _is_due(tries: Numbered, last: int) -> bool:
    """Each host backs off by itself, since a hook that fails on compute nodes may work on a login node."""
    if not last:
        return True
    newest, result = _read(tries.path(last)), _read(tries.path(last) / "result")
    if result.get("sent"):
        return False
    if newest and not result and clock.now() - newest["time"] < ABANDONED_SECONDS and may_be_alive(newest):
        return False
    if _read(tries.path(last) / "result").get("sent"):  # its process has finished since we looked
        return False
    earlier = (_read(tries.path(number)) for number in range(1, last + 1))
    times = [each["time"] for each in earlier if each.get("host") == socket.gethostname()]
    if len(times) < 2:
        return True
    return bool(
        clock.now() - times[-1] >= min(FIRST_PAUSE_SECONDS * 2 ** (len(times) - 2), LONGEST_PAUSE_SECONDS)
    )


def _read(folder: Path) -> Record:
    """Empty for a claim that is not there, or that a purge or a crash has damaged."""
    try:
        return read_claim(folder) or {}
    except CampaignError as error:
        log.debug("Passing over a record of a stall: %s", error)
        return {}
