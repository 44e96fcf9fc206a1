"""What has to hold after the soak. Each check returns what is wrong, if anything is."""

import hashlib
from pathlib import Path

from benchmarks.soak.faults import FAULTS
from benchmarks.soak.witness import WAKING_SECONDS
from campaign.journal.event_log import EventLog
from campaign.journal.events import (
    AttemptStarted,
    CheckpointCommitted,
    CheckpointLost,
    CheckpointTorn,
    HostIncident,
    StageDone,
    decode,
)


def weights(status):
    return {
        name: hashlib.sha256(Path(stage["outputs"]["hf"], "model.safetensors").read_bytes()).hexdigest()
        for name, stage in status["stages"].items()
        if "hf" in stage["outputs"]
    }


def lost_checkpoints(events, damaged):
    """Attempts that resumed from less than the newest checkpoint which no fault had spoilt."""
    newest, wrong = {}, []
    for event in events:
        stage = event.stage
        if isinstance(event, CheckpointCommitted) and (stage, event.step) not in damaged:
            newest[stage] = max(newest.get(stage, 0), event.step)
        elif isinstance(event, AttemptStarted) and (event.resumed_from or 0) < newest.get(stage, 0):
            wrong.append(f"{stage}'s attempt {event.attempt} did not resume from step {newest[stage]}")
    return wrong


def good_checkpoints_set_aside(events, scene):
    """Those that no fault had spoilt, and that were committed or bear the trainer's mark of a whole save."""

    def was_whole(event):
        if isinstance(event, CheckpointTorn):
            return (scene.project.dir / event.place / ".complete").exists()
        return isinstance(event, CheckpointLost) and not event.pruned

    return [
        f"{event.stage}@{event.step}: {event.reason}"
        for event in events
        if was_whole(event) and (event.stage, event.step) not in scene.damaged
    ]


def hosts_blamed_for_storage(events, scene):
    """Strikes and exclusions between a storage fault and the next checkpoint, of hosts that were up."""
    return [
        f"{event.verdict} {event.host}, after {fault.name}: {event.reason}"
        for event in events
        if isinstance(event, HostIncident) and event.verdict != "slow"
        if not any(absence.name == event.host and absence.covers(event.time) for absence in scene.absences)
        for fault in scene.struck
        if FAULTS[fault.name].storage_only and fault.covers(event.time)
    ]


def second_writers(events, witness, damaged):
    wrong = [f"{stage}@{step} was written to again" for stage, step in witness.overwritten - damaged]
    if witness.longest_overlap > WAKING_SECONDS:
        wrong.append(f"ranks of two attempts ran side by side for {witness.longest_overlap:.0f} s")
    if witness.most_ranks < witness.world:
        wrong.append("the witness never saw the ranks")
    holder = {}
    for event in events:
        if isinstance(event, AttemptStarted):
            holder[event.stage] = event.slot
        elif isinstance(event, CheckpointCommitted | StageDone) and event.slot < holder.get(event.stage, 0):
            wrong.append(f"job {event.job} committed after its successor had started")
    return wrong


def judge_so_far(scene, witness):
    """What has to hold at any time."""
    events = [decode(record) for record in EventLog(scene.project.dir / "journal").read_new()]
    return {
        "there were never two writers": second_writers(events, witness, scene.damaged),
        "no committed checkpoint was lost": lost_checkpoints(events, scene.damaged),
        "no good checkpoint was set aside": good_checkpoints_set_aside(events, scene),
        "no host was blamed for a storage fault": hosts_blamed_for_storage(events, scene),
    }


def judge_the_end(scene, undisturbed):
    project, status = scene.project, scene.project.status()
    reasons = [f"{name}: {stage['reason']}" for name, stage in status["stages"].items() if stage["reason"]]
    # One that a fault tore stays where it is, if the survivors saved a later step and none resumed from it.
    torn = {f"{stage}@{step}" for stage, step in scene.damaged}
    damaged = project.json("artifacts", "verify", code=None)["damaged"]
    found = weights(status)
    return {
        "it finished with no person": [] if status["state"] == "done" else [status["state"], *reasons],
        "the weights are bit-identical": [
            name for name in undisturbed if found.get(name) != undisturbed[name]
        ],
        "every artifact that no fault tore verifies": [each for each in damaged if each["ref"] not in torn],
        "no job or process is left": [*scene.slurm.queue("PENDING,RUNNING,COMPLETING"), *project.processes()],
    }
