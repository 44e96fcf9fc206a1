"""What the job tells an attempt's trainer as it starts. `node/trainer/protocol.py` defines it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from campaign.chain.stage_run import StageRun
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.linked_saves import script_layout
from campaign.frameworks import registry
from campaign.node.trainer import protocol
from campaign.node.trainer.protocol import AdapterEntry, AttemptSettings, MirrorSettings
from campaign.policy.grace import grace_seconds
from campaign.policy.start_checks import TRAININGS
from campaign.spec.stage import START_FROM

_MOST_LISTED = 10_000  # steps; Linux allows a variable 128 KiB
_NCCL_ERRORS = "TORCH_NCCL_ASYNC_ERROR_HANDLING"  # older torch reads it without its first word


def trainer_variables(
    run: StageRun,
    folder: Path,
    inputs: Mapping[str, Path],
    resume: FoundCheckpoint | None,
    mirror: MirrorSettings,
) -> dict[str, str]:
    generation, replay = run.generation, run.generation.open_replay
    sources = [
        source
        for reader in run.state.plans.stages.values()
        for source in reader.stage.inputs.values()
        if source.stage == run.name and source.step
    ]
    settings: AttemptSettings = {
        "version": protocol.VERSION,
        "adapters": _adapters(run.stage.adapter),
        "owner": f"{run.name}/{run.version.generation}",
        "claims": str(run.dir.save_folder_claims),
        "folder": str(folder),
        "orders_saves": run.stage.checkpoints.ordered,
        "grace": grace_seconds(run.stage),
        "save_at": sorted({source.step or 0 for source in sources if source.kind == "checkpoint"}),
        "trains_again": bool(generation.warnings.get(TRAININGS)),
        "guard": run.stage.guard.enabled,
        # Steps that were only offered were read in the log, which may count otherwise than an adapter.
        "skip": [
            list(old.event.skip)
            for old in generation.rollbacks
            if old.event.skip and not old.event.unconfirmed
        ],
        "replay": [[replay.event.trusted + 1, replay.event.step]] if replay else [],
    }
    if wish := _on_failure(run):
        settings["on_failure"], settings["mirror"] = wish, mirror
    if resume:
        settings["resume_layout"] = resume.layout
    if layout := script_layout(run):
        settings["script_layout"] = layout
    if START_FROM in inputs:
        settings["start_from"] = str(inputs[START_FROM])
    if run.attempts and (generation.rollbacks or generation.set_aside):
        settings["discarded_since"] = run.attempts[0].started
    to_come = sorted(step for step in generation.skipped_steps if step > (resume.step if resume else 0))
    return {
        protocol.VARIABLE: json.dumps(settings),
        "CAMPAIGN_SKIP_STEPS": " ".join(map(str, to_come[:_MOST_LISTED])),
        **(_nccl_variables(run) if wish else {}),
    }


def _on_failure(run: StageRun) -> Literal["auto", "always"] | None:
    """Not in a replay, whose steps are in doubt, nor by default in a stage that was frozen without it."""
    wish = run.stage.checkpoints.on_failure
    if wish is False or run.generation.open_replay:
        return None
    return "always" if wish else None if "checkpoints" in run.version.predates else "auto"


def _nccl_variables(run: StageRun) -> dict[str, str]:
    """NCCL's watchdog would end the survivors before they save. It stays on unless ours replaces it."""
    stage = run.stage
    last = next((old.can for old in reversed(run.attempts) if old.first_step is not None), None)
    will_save = (
        "save-on-failure" in last if last is not None else stage.checkpoints.on_failure or stage.recipe
    )
    is_set = any(name in stage.env or name in os.environ for name in (_NCCL_ERRORS, _NCCL_ERRORS[6:]))
    return {_NCCL_ERRORS: "0"} if will_save and stage.watchdog.step != 0 and not is_set else {}


def _adapters(choice: str) -> list[AdapterEntry]:
    return [
        {
            "name": name,
            "path": str(adapter.path),
            "modules": list(adapter.modules),
            "preload": list(adapter.preload),
        }
        for name, adapter in registry.adapters().items()
        if choice in ("auto", name)
    ]
