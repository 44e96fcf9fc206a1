"""The command line and the variables that a stage's command gets."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from campaign.base.files import exists
from campaign.chain.job_setup import UNDO_PREFIX
from campaign.chain.network import network_variables
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion
from campaign.node import call
from campaign.spec.places import locate_place
from campaign.spec.stage import Stage


def variable(kind: str, name: str) -> str:
    return f"CAMPAIGN_{kind}_{name.upper().replace('-', '_')}"


def as_argv(command: str | tuple[str, ...], signal: str | None = None) -> tuple[str, ...]:
    """A string goes through bash, which must outlive the signal that its trainer is to handle."""
    if not isinstance(command, str):
        return command
    trap = f"trap : {signal}; " if signal and sys.platform != "linux" else ""
    return ("bash", "-c", trap + command)


def command_line(stage: Stage) -> tuple[str, ...]:
    if stage.command is not None:
        return as_argv(stage.command, stage.signal)
    assert stage.function
    return (stage.site.python or sys.executable, call.__file__, stage.function, json.dumps(stage.arguments))


def shared_workdir(run: RunDir, version: StageVersion) -> Path:
    return run.path / version.workdir


def workdir(run: RunDir, version: StageVersion) -> Path:
    """Where the command runs. A folder of the stage's own is there once an attempt has been prepared."""
    shared = shared_workdir(run, version)
    if not version.own_folder:
        return shared
    inside = shared.relative_to(run.sources / (version.source or ""))
    return run.own_folder(version.stage.name, version.generation) / inside


def output_places(run: RunDir, version: StageVersion) -> dict[str, Path]:
    """Where the script writes each output that has a `from`."""
    return {
        name: locate_place(output.place, workdir(run, version), run.checkpoint_folder(version))
        for name, output in version.stage.outputs.items()
        if output.place
    }


def stage_environment(run: RunDir, version: StageVersion) -> dict[str, str]:
    """What the command and the stage's probe both get, in every attempt."""
    stage = version.stage
    defaults = {"PYTHONUNBUFFERED": "1"}
    if stage.site.is_local:
        defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        defaults["OMP_WAIT_POLICY"] = "PASSIVE"  # the cores are shared, so idle threads must not spin on them
    if stage.site.is_local or stage.ranks_per_node > 1:
        defaults |= {"OMP_NUM_THREADS": "1"} if stage.nodes * stage.ranks_per_node > 1 else {}
    elif cpus := os.environ.get(stage.site.scheduler_plugin.cpus_variable or ""):
        defaults["OMP_NUM_THREADS"] = cpus  # a rank that has the node to itself keeps the scheduler's count
    env = {name: value for name, value in defaults.items() if name not in os.environ}
    env |= {name: "" for name in os.environ if name.startswith(UNDO_PREFIX)}  # they can hold secrets
    env["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    env |= stage.env | network_variables(stage, earlier_site="site" in version.predates)
    if path := env.get("PYTHONPATH", os.environ.get("PYTHONPATH")):
        frozen = (
            _frozen(entry, Path(version.folder), workdir(run, version)) for entry in path.split(os.pathsep)
        )
        env["PYTHONPATH"] = os.pathsep.join(frozen)
    if stage.site.node_local:
        env["CAMPAIGN_NODE_LOCAL"] = os.path.expandvars(stage.site.node_local)
    return env | {"CAMPAIGN_STAGE": stage.name, "CAMPAIGN_DIR": str(run.path)}


def _frozen(entry: str, folder: Path, copy: Path) -> str:
    """An import path into the campaign's folder has to lead into its frozen copy."""
    inside = copy / Path(entry).relative_to(folder) if Path(entry).is_relative_to(folder) else None
    return str(inside) if inside and exists(inside) else entry


def path_variables(inputs: Mapping[str, Path], outputs: Mapping[str, Path]) -> dict[str, str]:
    pairs = (("INPUT", inputs), ("OUTPUT", outputs))
    return {variable(kind, name): str(path) for kind, paths in pairs for name, path in paths.items()}
