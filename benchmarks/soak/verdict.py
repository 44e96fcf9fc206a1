"""What has to hold after the soak. Each check returns what is wrong, if anything is."""

import hashlib
from pathlib import Path

from benchmarks.soak.witness import WAKING_SECONDS
from campaign.journal.event_log import EventLog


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
        stage = event["stage"]
        if event["event"] == "checkpoint" and (stage, event["step"]) not in damaged:
            newest[stage] = max(newest.get(stage, 0), event["step"])
        elif event["event"] == "attempt-started" and (event["resumed_from"] or 0) < newest.get(stage, 0):
            wrong.append(f"{stage}'s attempt {event['attempt']} did not resume from step {newest[stage]}")
    return wrong


def second_writers(events, witness, damaged):
    wrong = [f"{stage}@{step} was written to again" for stage, step in witness.overwritten - damaged]
    if witness.longest_overlap > WAKING_SECONDS:
        wrong.append(f"ranks of two attempts ran side by side for {witness.longest_overlap:.0f} s")
    if witness.most_ranks < witness.world:
        wrong.append("the witness never saw the ranks")
    holder = {}
    for event in events:
        if event["event"] == "attempt-started":
            holder[event["stage"]] = event["link"]
        elif event["event"] in ("checkpoint", "done") and event["link"] < holder.get(event["stage"], 0):
            wrong.append(f"job {event['job']} committed after its successor had started")
    return wrong


def judge(scene, witness, undisturbed):
    project, status = scene.project, scene.project.status()
    events = EventLog(project.dir / "journal").read_new()
    reasons = [f"{name}: {stage['reason']}" for name, stage in status["stages"].items() if stage["reason"]]
    verified = project.cli("artifacts", "verify", code=None)
    found = weights(status)
    return {
        "it finished with no person": [] if status["state"] == "done" else [status["state"], *reasons],
        "the weights are bit-identical": [
            name for name in undisturbed if found.get(name) != undisturbed[name]
        ],
        "there were never two writers": second_writers(events, witness, scene.damaged),
        "no committed checkpoint was lost": lost_checkpoints(events, scene.damaged)
        + [verified.stdout] * bool(verified.returncode),
        "no job or process is left": [*scene.slurm.queue("PENDING,RUNNING,COMPLETING"), *project.processes()],
    }
