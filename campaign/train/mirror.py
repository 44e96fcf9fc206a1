"""For a trainer without replicas: a recent snapshot in each node's memory, with a copy on another node."""

import collections
import errno
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Self

from campaign.base.disk import Record
from campaign.base.errors import BadInput
from campaign.base.storage import optional
from campaign.node.snapshot_keeper import NodeMemory, PartLabel
from campaign.node.trainer.link import host_names, warn
from campaign.node.trainer.protocol import MirrorSettings, read_settings
from campaign.policy.mirror_interval import MIRROR_SECONDS, MOST_COST, snapshot_interval
from campaign.train import reporting
from campaign.train.errors import CheckpointMismatch
from campaign.train.free_memory import free_shared_memory
from campaign.train.interpreter_time import InterpreterTime
from campaign.train.mirror_loader import MirrorLoader, NoSnapshot
from campaign.train.mirror_plan import Partners, choose_partners
from campaign.train.probe import CheckpointProbe, CheckpointRejected, TakenSnapshot
from campaign.train.ranks import Ranks
from campaign.train.replica_layout import ReplicaLayout
from campaign.train.snapshot_parts import SnapshotPart, TransferAbandoned, exchange_parts, write_part
from campaign.train.state import TrainingState

SECONDS_VARIABLE = "CAMPAIGN_MIRROR_SECONDS"
MEMORY_SHARE = 0.8  # of what is free, that the snapshots may take at their peak
EARLY_COST = MOST_COST / 4  # of the training time, for snapshots that are taken early because of a save
_TOPIC = "mirror"


class ResumePoint(NamedTuple):
    """Where training stands, and what its schedule of saves has to know after a resume."""

    step: int
    unsaved: float  # seconds of training since the last save
    save_seconds: float  # that a save takes


class Mirror:
    """Keeps snapshots and resumes from them. Nothing that goes wrong in keeping one reaches the trainer.

    All ranks call `resume`, `spread` and `keep` together; the last two on the checkpointer's thread.
    """

    def __init__(self, ranks: Ranks, probe: CheckpointProbe, settings: MirrorSettings) -> None:
        self.is_on = True
        self._ranks, self._probe, self._settings = ranks, probe, settings
        self._owner, self._is_asked_for = (
            read_settings()["owner"],
            read_settings().get("on_failure") == "always",
        )
        self._memory = NodeMemory(os.environ.get("CAMPAIGN_AGENT", ""), host_names())
        self._wanted = self._interval = _wanted_seconds()
        self._partners: Partners | None = None
        self._ranks_here = 1  # ranks that share this machine's memory, as virtual nodes do
        self._loaded: SnapshotPart | None = None  # until it has been spread
        self._resumed_at: int | None = None
        self._last: PartLabel | None = None  # this rank's, of the snapshot that the nodes hold
        self._taken_at, self._cost = time.monotonic(), math.inf
        self._warning: str | None = None
        self._save_waits = threading.Event()

    @classmethod
    def if_wanted(
        cls, ranks: Ranks, probe: CheckpointProbe, replicas: Callable[[], ReplicaLayout | None]
    ) -> Self | None:
        settings = read_settings().get("mirror")
        is_managed = "CAMPAIGN_RESUME" in os.environ and os.environ.get("CAMPAIGN_CHECKPOINTS")
        if not settings or not is_managed or sys.platform != "linux":
            return None
        if ranks.size == 1 or replicas():
            return None
        if suspect := settings["suspect"]:
            ranks.say(f"keeping no mirror, because {suspect} is suspected of wrong results")
            return None
        if settings.get("may_exhaust_memory"):
            ranks.say("keeping no mirror, in case its memory was why two attempts failed at one step")
            return None
        if ranks.rank == 0:
            reporting.announce("mirror")
        return cls(ranks, probe, settings)

    def resume(self, state: TrainingState) -> ResumePoint | None:
        """Load the newest snapshot, or say why not."""
        ranks, settings = self._ranks, self._settings
        try:
            hosts, held = self._survey()
            loader = MirrorLoader(ranks, self._memory, hosts)
            part = loader.fetch(held, self._owner, settings)
            load = loader.prepare(part, state)
        except (NoSnapshot, CheckpointMismatch, OSError) as error:
            if settings["since"] < settings["attempt"]:
                ranks.say(f"not resuming from the mirror, because {_why(error)}")
            self._keep_only(None)
            return None
        finally:
            self._taken_at = time.monotonic()
        notes = load()  # an error from here on is the trainer's, as half a state cannot go on from step 0
        step, exchanged = part.label.step, loader.bytes_exchanged()
        self._loaded, self._resumed_at, self._probe.previous = part, step, notes["previous"]
        ranks.say(
            f"resumed from the mirror at step {step}; {exchanged / 1e6:,.3f} MB came from other nodes, "
            "and nothing from the shared disk"
        )
        return ResumePoint(*notes["position"])

    def spread(self) -> None:
        """After `resume`: give the snapshot its two copies again, as a lost node has taken some along."""
        part, self._loaded = self._loaded, None
        assert part

        def spread() -> None:
            self._ranks.each(lambda: self._keep_only(part.label))
            label = part.label._replace(attempt=self._settings["attempt"])
            self._store(SnapshotPart(label, part.file), InterpreterTime())

        self._or_turn_off(spread)

    def is_due(self) -> bool:
        """By rank 0's clock. A save outdates the snapshot, so the next comes early if that costs little."""
        elapsed = time.monotonic() - self._taken_at
        is_outdated = self._last is not None and self._last.checkpoint != self._probe.previous.get("step", 0)
        is_early = is_outdated and elapsed * EARLY_COST >= self._cost
        return self._ranks.rank == 0 and (elapsed >= self._interval or is_early)

    def keep(self, taken: TakenSnapshot, position: ResumePoint) -> None:
        """Probe the snapshot and store it on both nodes. Only then is the last one dropped."""
        try:
            self._or_turn_off(lambda: self._keep(taken, position))
        finally:
            self._taken_at = time.monotonic()  # so that a slow network is not busy all the time
            taken.released.set()

    def give_way(self) -> None:
        """A save has been asked for, which may be the job's last. A transfer ends at its next block."""
        self._save_waits.set()

    def begin_save(self, step: int) -> None:
        """On the save's thread. A resume from a snapshot of that step would leave the save out."""
        self._save_waits.clear()
        if self._last and self._last.step == step:
            self._keep_only(None)

    def close(self, saved: int | None) -> None:
        """Give the memory back, if the checkpoint of step `saved` has made the snapshot needless."""
        if self._last and self._last.step <= (saved or 0):
            self._keep_only(None)

    def _keep_only(self, label: PartLabel | None) -> None:
        """Drop this node's parts of all other snapshots."""
        self._last = label
        with optional("drop the node's snapshots"):
            self._memory.keep_only(label and label.snapshot)

    def _survey(self) -> tuple[list[str], dict[str, list[PartLabel]]]:
        """Choose the partners. Returns, on rank 0, each rank's host and what each host holds."""
        ranks = self._ranks
        try:
            host, labels = ranks.each(self._memory.contents)
        except OSError as error:
            self._turn_off(_why(error))
            raise
        places = ranks.gather((host, os.uname().nodename))
        hosts, machines = [host for host, _ in places], collections.Counter(name for _, name in places)
        reporters = {host: rank for rank, host in enumerate(hosts)}
        roles = [
            (partners, machines[name], reporters[host] == rank)
            for rank, (partners, (host, name)) in enumerate(zip(choose_partners(hosts), places, strict=True))
        ]
        self._partners, self._ranks_here, reports = ranks.scatter(roles)
        # A second `load` in one attempt gives what the first gave.
        attempt = self._settings["attempt"]
        usable = [label for label in labels if label.attempt < attempt or label.step == self._resumed_at]
        return hosts, dict(each for each in ranks.gather((host, usable) if reports else None) if each)

    def _keep(self, taken: TakenSnapshot, position: ResumePoint) -> None:
        ranks, interpreter, previous = self._ranks, InterpreterTime(), self._probe.previous
        step = taken.step
        try:
            self._probe.examine(taken, interpreter, tells_job=False)
        except CheckpointRejected as error:
            ranks.say(f"keeping no snapshot of step {step}, as the probe objects: {error}")
        else:
            ranks.each(lambda: self._check_room(taken.snapshot.size))
            attempt, checkpoint = self._settings["attempt"], previous.get("step", 0)
            label = PartLabel(attempt, step, self._owner, ranks.size, checkpoint, ranks.rank, 0, "")
            notes: Record = {"previous": previous, "position": position}
            part = ranks.each(lambda: write_part(taken.snapshot, label, notes, interpreter))
            taken.released.set()
            self._store(part, interpreter)
        self._pace(step, ranks.broadcast(ranks.reduce(taken.stall + interpreter.seconds, max)))

    def _check_room(self, size: int) -> None:
        """The last snapshot stays until the next is whole, so at the peak a node holds two."""
        each = size * self._ranks_here * (2 if self._partners else 1)
        needed, free = 2 * each, free_shared_memory() + (each if self._last else 0)
        if needed > MEMORY_SHARE * free:
            raise NoSnapshot(
                f"a node would need {needed / 1e9:.3g} GB of shared memory for it, "
                f"and has {MEMORY_SHARE * free / 1e9:.3g} GB to spare"
            )

    def _store(self, own: SnapshotPart, interpreter: InterpreterTime) -> None:
        ranks, partners = self._ranks, self._partners

        def store() -> None:
            parts = [own]
            if partners:
                with interpreter.unless_bulk(own.label.size):
                    sends, gives_way = [(partners.target, own)], self._save_waits.is_set
                    other = exchange_parts(ranks, sends, partners.source, gives_way=gives_way)
                if other is None:
                    raise NoSnapshot(f"rank {partners.source}'s part was changed on its way to {ranks.rank}")
                parts.append(other)
            for part in parts:
                self._memory.put(part.label, part.file.fileno())

        ranks.each(store)
        self._keep_only(own.label)

    def _pace(self, step: int, cost: float) -> None:
        """`cost` is the longest that a rank's training stood still, and the same on all."""
        is_first, self._cost = self._cost == math.inf, cost
        interval = snapshot_interval(self._wanted, cost, is_first)
        costly = f"a snapshot holds training up for {cost:.3g} s"
        if is_first and self._last:
            where = "on two nodes" if self._partners else "on this node"
            self._ranks.say(f"mirrored step {step}, in memory {where}; {costly}")
        if self._is_asked_for:
            warning = f"The mirror costs over {MOST_COST:.0%} of the time, as {costly}."
            self._warn(self._warning or ("" if interval == self._wanted else warning))
        elif interval is None:
            self._turn_off(f"{costly}, which is over {MOST_COST:.0%} of the time")
        else:
            self._warn("")
            if interval > 1.5 * self._interval or (interval > self._interval == self._wanted):
                self._ranks.say(
                    f"mirroring every {interval:.0f} s, to cost at most {MOST_COST:.0%}: {costly}"
                )
            self._interval = interval

    def _or_turn_off(self, work: Callable[[], None]) -> None:
        try:
            work()
        except TransferAbandoned:
            self._keep_only(self._last)
        except (ConnectionError, TimeoutError) as error:  # the job replaces the agent, or else its node
            self._ranks.say(f"a snapshot was not mirrored, because {_why(error)}")
            self._keep_only(self._last)
        except (NoSnapshot, OSError) as error:  # `Ranks.each` has raised these on all
            self._turn_off(_why(error))
        except Exception as error:
            # Most likely a rank has died, and then the snapshots are about to be needed.
            self.is_on = False
            self._ranks.say(f"no more snapshots are mirrored in this attempt, after a {type(error).__name__}")

    def _turn_off(self, why: str) -> None:
        self.is_on = False
        self._keep_only(None)
        self._warn(f"The mirror is off, so a failure costs all since the last checkpoint: {why}.")
        if self._ranks.rank == 0:
            reporting.withdraw("mirror")

    def _warn(self, text: str) -> None:
        if self._ranks.rank == 0 and text != self._warning:
            warn(_TOPIC, text)
        self._warning = text


def _why(error: Exception) -> str:
    """An error's name and not its text, which would read as the cause of a later crash."""
    if isinstance(error, ConnectionError | TimeoutError):
        return "a node's agent, which holds the snapshots, does not answer"
    if isinstance(error, OSError):
        return f"a node's shared memory answers {errno.errorcode.get(error.errno or 0)}"
    return f"the snapshot does not fit: {error}" if isinstance(error, CheckpointMismatch) else str(error)


def _wanted_seconds() -> float:
    text = os.environ.get(SECONDS_VARIABLE, "").strip()
    try:
        seconds = float(text or MIRROR_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise BadInput(f"{SECONDS_VARIABLE} must be a positive number of seconds, not {text!r}")
    return seconds
