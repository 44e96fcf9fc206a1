"""What every artifact records about how it was made."""

import functools
import importlib.metadata
import platform

from campaign.base.disk import Record
from campaign.journal.events import RollbackOrdered
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State

_ROLLBACK_KEYS = ("time", "step", "to_step", "reason", "skip")
_SET_ASIDE_KEYS = ("step", "reason", "place", "time")
_TRAINERS = ("transformers", "accelerate", "deepspeed", "lightning", "peft", "torchtitan", "trl")
_PACKAGES = ("parsl-campaign", "parsl", "torch", *_TRAINERS)


@functools.cache
def _versions() -> dict[str, str]:
    """Of the environment that runs the job, which is also that of recipes and functions by default."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def _rollback(event: RollbackOrdered) -> Record:
    record = {key: getattr(event, key) for key in _ROLLBACK_KEYS}
    return record | {"skip": None, "skip_offered": event.skip} if event.unconfirmed else record


def provenance(state: State, declared: StageVersion, input_lineage: Record) -> Record:
    from ClusterShell.NodeSet import NodeSet

    stage, attempts = declared.stage, state.history.attempts(declared)
    generation = state.history.generation(declared)
    hosts = {host for attempt in attempts for host in attempt.hosts}
    choices = {key: choice.model_dump(mode="json") for key, choice in stage.choices.items()}
    return {
        "campaign": state.run.name,
        "campaign_id": state.run.id,
        "stage": stage.name,
        "generation": declared.generation,
        "plans": sorted({declared.revision, *(attempt.revision for attempt in attempts)}),
        "code": {"source": declared.source, "commit": declared.commit},
        "command": stage.command,
        "function": stage.function,
        "recipe": stage.recipe,
        "arguments": stage.arguments,
        "site": stage.site.name,
        "jobs": list(dict.fromkeys(attempt.job for attempt in attempts)),
        "hosts": sorted(hosts) if len(hosts) <= 64 else [str(NodeSet.fromlist(hosts))],
        "versions": _versions(),
        "rollbacks": [_rollback(old.event) for old in generation.rollbacks],
        "set_aside": [{key: getattr(old, key) for key in _SET_ASIDE_KEYS} for old in generation.set_aside],
        **({"variant": stage.settings} if stage.variant else {}),
        **({"choices": choices} if choices else {}),
        **input_lineage,
    }
