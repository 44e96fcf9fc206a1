"""Numbers, times and lists as the page prints them."""

import logging
import math
import time
from collections.abc import Mapping, Sequence

from campaign.base.durations import format_duration
from campaign.report.goodput import PARTS
from campaign.report.summary import HOUR

MOST_HOSTS = 4
LONGEST_TEXT = 2000

log = logging.getLogger(__name__)


def clock(moment: float, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    try:
        return time.strftime(layout, time.localtime(moment))
    except (OverflowError, OSError, ValueError) as error:
        log.debug("Cannot format the time %r: %s", moment, error)
        return "?"


def duration(seconds: float) -> str:
    """In its two largest units."""
    grain = 60 if seconds >= 3600 else 0.1
    if seconds >= 2 * 86400:
        grain = 3600
    return format_duration(round(seconds / grain) * grain)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else noun + 's'}"


def size(amount: float) -> str:
    power = min(5, int(math.log10(max(1, amount)) // 3))
    return f"{amount / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def shorten(text: str, longest: int = LONGEST_TEXT) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def hosts(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_HOSTS:,} more" if len(names) > MOST_HOSTS else ""
    return ", ".join(names[:MOST_HOSTS]) + more


def _apportion(node_ms: Mapping[str, int], units: int) -> dict[str, int]:
    """Round the parts so that they still add up to `units`: the largest remainders go up."""
    shares = {str(part): divmod(node_ms[part] * units, node_ms["total"] or 1) for part in PARTS}
    short = units - sum(whole for whole, _ in shares.values())
    rounded_up = sorted(shares, key=lambda part: -shares[part][1])[:short]
    return {part: whole + 1 if part in rounded_up else whole for part, (whole, _) in shares.items()} | {
        "total": units
    }


def hours(node_ms: Mapping[str, int], largest: int) -> dict[str, str]:
    """With as many decimals as give `largest` four figures."""
    decimals = min(6, max(0, 3 - math.floor(math.log10(largest / HOUR)))) if largest else 0
    rounded = _apportion(node_ms, round(node_ms["total"] * 10**decimals / HOUR))
    return {part: f"{units / 10**decimals:,.{decimals}f}" for part, units in rounded.items()}


def percentages(node_ms: Mapping[str, int]) -> dict[str, str]:
    rounded = _apportion(node_ms, 1000 if node_ms["total"] else 0)
    return {part: f"{units / 10:.1f}%" for part, units in rounded.items()}
