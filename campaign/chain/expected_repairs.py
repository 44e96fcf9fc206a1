"""Notes until when a timer or an attached driver can be counted on to queue what is missing.

While one can, a stage that is between two jobs needs no person. The notes are only hints: without them, a
person is told.
"""

import logging
from itertools import pairwise
from pathlib import Path
from typing import Literal

from campaign.base import clock
from campaign.base.disk import Record, discard, make_folder, read_record, write_record
from campaign.base.errors import CampaignError
from campaign.base.files import exists
from campaign.base.storage import optional
from campaign.chain.job_status import may_be_alive, this_process
from campaign.journal.layout import RunDir

LONGEST_PERIOD_SECONDS = 2 * 3600  # of a timer that is counted on
OVERLAP_SECONDS = 2  # repairs as close as this count as one
JITTER = 0.25  # the share by which two periods of one timer may differ

log = logging.getLogger(__name__)

_Repairer = Literal["timer", "driver"]


def is_repair_expected(run: RunDir) -> bool:
    now, driver = clock.now(), _read(run, "driver")
    return now < _read(run, "timer").get("until", 0) or (
        now < driver.get("until", 0) and may_be_alive(driver)
    )


def note_repair(run: RunDir, now: float) -> None:
    """Three repairs at even intervals show a timer. It is counted on until the next is half a period late."""
    times = _read(run, "timer").get("times", [])
    if times and abs(now - times[-1]) < OVERLAP_SECONDS:
        return
    times = [*times[-2:], now]
    periods = sorted(later - earlier for earlier, later in pairwise(times))
    is_timer = len(periods) == 2 and periods[1] <= min(LONGEST_PERIOD_SECONDS, (1 + JITTER) * periods[0])
    _write(run, "timer", {"times": times, "until": now + 1.5 * periods[1] if is_timer else 0})


def note_driver(run: RunDir, seconds: float) -> None:
    """An attached driver will look at the queue again within so long."""
    _write(run, "driver", {**this_process(), "until": clock.now() + seconds})


def forget_driver(run: RunDir) -> None:
    discard(_file(run, "driver"))


def _file(run: RunDir, who: _Repairer) -> Path:
    return run.path / "repairs" / f"{who}.json"


def _read(run: RunDir, who: _Repairer) -> Record:
    with optional("read when the next repair is due"):
        try:
            record = read_record(_file(run, who)) or {}
        except CampaignError as error:
            log.debug("Counting on no %s: %s", who, error)
        else:
            return record if record.get("run") == str(run.path) else {}  # nobody repairs a copy
    return {}


def _write(run: RunDir, who: _Repairer, record: Record) -> None:
    with optional("note when the next repair is due"):
        if exists(run.plans.folder):  # a campaign that was deleted stays so
            make_folder(_file(run, who).parent)
            write_record(_file(run, who), {"run": str(run.path), **record})
