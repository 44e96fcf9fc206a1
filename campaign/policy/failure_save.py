"""Whether the surviving ranks can save the current step, and which of them writes what."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from campaign.node.trainer.protocol import HeldReport

SHORTEST_SECONDS, LONGEST_SECONDS = 60, 600
BEFORE_A_KILL_SECONDS = 5  # once the scheduler has sent its last warning


@dataclass(frozen=True)
class SaveTerms:
    """What the job allows a save on failure."""

    seconds: float
    newest_checkpoint: int = 0
    suspects: Collection[str] = ()  # hosts whose tensors are not used


class Share(NamedTuple):
    """What one rank writes: its own state, and this share of the tensors that its replicas have too."""

    number: int
    of: int
    for_partner: bool


@dataclass(frozen=True)
class SavePlan:
    turn: int
    step: int
    shares: Mapping[int, Share]  # by rank
    leader: int  # it writes rank 0's state, and commits


@dataclass(frozen=True)
class Unready:
    reason: str
    may_change: bool = False  # a rank is still to end its update


def time_allowed(unsaved_seconds: float, seconds_left: float, is_being_killed: bool) -> float:
    """No longer than the work that it would save, within bounds, and never into the job's last moments."""
    worth = max(SHORTEST_SECONDS, min(unsaved_seconds, LONGEST_SECONDS))
    return min(BEFORE_A_KILL_SECONDS if is_being_killed else worth, seconds_left / 2)


def target_turn(held: Collection[HeldReport]) -> int:
    """The latest that any rank has begun the update of. Every rank then has that turn's gradients."""
    return max((each["turn"] + (each["next"] in ("updating", "failed")) for each in held), default=0)


def is_catching_up(rank: HeldReport, turn: int) -> bool:
    return rank["turn"] == turn - 1 and rank["next"] in ("waiting", "updating")


def plan_save(held: Mapping[int, HeldReport]) -> SavePlan | Unready:
    """From the answers of the ranks that may be used."""
    if not held:
        return Unready("no rank that can be used has answered")
    turn, some = target_turn(held.values()), next(iter(held.values()))
    ready = {
        rank: each
        for rank, each in sorted(held.items())
        if each["turn"] == turn and each["next"] in ("not begun", "waiting")
    }
    may_change = any(is_catching_up(each, turn) for each in held.values())
    if turn == 0:
        return Unready("no step had been done")
    replicas: dict[str, list[int]] = defaultdict(list)
    for rank, each in ready.items():
        replicas[each["shard"]].append(rank)
    if len(replicas) < some["shards"]:
        return Unready("no replica of some of the weights has ended its update", may_change)
    steps = {each["step"] for each in ready.values()}
    if len(steps) > 1:
        return Unready("the ranks number their steps differently")
    lost = set(range(some["size"])).difference(ready)
    keepers = {each["keeps"]: rank for rank, each in ready.items() if each["keeps"] in lost}
    if missing := lost.difference(keepers):
        return Unready(f"no survivor has rank {min(missing)}'s random state and data position", may_change)
    shares = {
        rank: Share(number, len(ranks), ready[rank]["keeps"] in lost)
        for ranks in replicas.values()
        for number, rank in enumerate(ranks)
    }
    return SavePlan(turn, steps.pop(), shares, keepers.get(0, 0))


def find_disagreement(held: Mapping[int, HeldReport], digests: Mapping[int, str]) -> str | None:
    """Replicas must be equal to the last bit."""
    first: dict[str, int] = {}
    for rank, digest in sorted(digests.items()):
        other = first.setdefault(held[rank]["shard"], rank)
        if digests[other] != digest:
            one, two = (f"rank {each} ({held[each]['host']})" for each in (other, rank))
            return f"the replicas on {one} and {two} differ"
    return None
