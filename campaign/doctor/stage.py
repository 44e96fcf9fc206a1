"""The doctor's stage: on the user's site, with the Python and the variables of their largest stage."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from campaign.chain.stage_python import command_variables, stage_python
from campaign.node import own_program
from campaign.plan.submitter import submitter_environment
from campaign.spec.load import load_plan
from campaign.spec.oneccl import with_oneccl_of
from campaign.spec.queues import choose_queue, fitting_queues
from campaign.spec.stage import Limits, Notify, Plan, Stage, WatchdogSettings
from campaign_providers.clients import scheduler_of_this_machine

STAGE = "doctor"
OWN_FILE = "doctor.yaml"
STARTUP_SECONDS = 300
HANG_SECONDS = 10  # a real stage learns a longer limit, which would only make the doctor wait

_ACTIVATION = re.compile(r"\bactivate\b(?!\s+base\b)")


@dataclass(frozen=True)
class DoctorOptions:
    """What the user asked for. With no `nodes`, two are taken if the site is known to have them."""

    file: Path | None = None
    site: str | None = None
    profile: str | None = None
    overrides: Sequence[str] = ()
    nodes: int | None = None
    min_bandwidth: float = 0  # bytes a second


@dataclass(frozen=True)
class DoctorPlan:
    """The plan of the doctor's campaign, and what its ranks should find."""

    plan: Plan
    reports: Path  # the folder
    virtual_environment: str | None  # in which their Python should be

    @property
    def stage(self) -> Stage:
        return self.plan.stages[STAGE]

    def updated(self) -> Plan:
        """The same allocation, with one process on each node, and one node as a spare if there are several.

        So a swap needs no third node, which the sites' debug queues would refuse.
        """
        stage = self.stage
        spares = min(1, stage.nodes - 1)
        changes = {
            "command": (*(stage.command or ())[:-1], "spare" if spares else "nodes"),
            "launch": "nodes",
            "nodes": stage.nodes - spares,
            "spares": spares,
        }
        return self.plan.model_copy(update={"stages": {STAGE: stage.model_copy(update=changes)}})


def doctor_plan(folder: Path, options: DoctorOptions) -> DoctorPlan:
    """Writes the campaign's file into `folder`."""
    plan = _own_plan(folder, options)
    own, environment = plan.stages[STAGE], submitter_environment().python_env
    theirs, home = own, Path.cwd()
    if options.file:
        their_plan = load_plan(options.file, options.profile, options.overrides)
        theirs = max(their_plan.stages.values(), key=lambda stage: stage.nodes * stage.ranks_per_node)
        home = their_plan.folder
    elif not environment:  # `python` may then be anything, so it is tested as a recipe would run
        theirs = own.model_copy(update={"command": None})
    env = {**theirs.env, **command_variables(theirs, {**os.environ, **theirs.env})}
    python = stage_python(theirs, {**os.environ, **theirs.site.env, **env})
    is_activated = any(map(_ACTIVATION.search, theirs.site.setup))
    if os.sep in python or is_activated or "PATH" in {**theirs.site.env, **env}:
        environment = None  # the user has chosen another on purpose
    if os.sep in python:
        python = str(home / python)
    (reports := folder / "reports").mkdir()
    stage = own.model_copy(
        update={
            "site": theirs.site,
            "queue": theirs.site.queue if options.file else own.queue,
            "ranks_per_node": theirs.ranks_per_node,
            "env": env,
            "command": (python, own_program.__file__, "campaign.doctor.rank", str(reports), "ranks"),
            "watchdog": WatchdogSettings(
                startup=theirs.watchdog.startup or STARTUP_SECONDS,
                step=HANG_SECONDS,
                node=theirs.watchdog.node,
            ),
            # A site's defaults must not change the examination, or page anybody.
            **{"launch": "ranks", "restart": "cold", "spares": 0, "drill": (), "pair_test": 0, "pack": False},
            **{"limits": Limits(), "notify": Notify()},
        }
    )
    stage = with_oneccl_of(stage, theirs if options.file else None)
    nodes = options.nodes or (2 if _has_two_nodes(stage, theirs) else 1)
    stage = stage.model_copy(update={"nodes": nodes, "min_nodes": nodes - 1 or None})
    choose_queue(stage)
    return DoctorPlan(plan.model_copy(update={"stages": {STAGE: stage}}), reports, environment)


def _own_plan(folder: Path, options: DoctorOptions) -> Plan:
    site = options.site or scheduler_of_this_machine()
    stage = {
        "command": ["python"],
        "outputs": {"proof": "file"},
        "nodes": options.nodes or 1,
        "walltime": "10m",
    }
    document = {
        "name": STAGE,
        "site": "local" if options.file else str(Path(site).resolve()) if Path(site).is_file() else site,
        "source": [],
        "stages": {STAGE: stage},
    }
    (folder / OWN_FILE).write_text(json.dumps(document))
    return load_plan(folder / OWN_FILE, None, () if options.file else options.overrides)


def _has_two_nodes(stage: Stage, theirs: Stage) -> bool:
    """A request for more nodes than there are may wait for ever."""
    site = stage.site
    if not site.queues:
        return site.launcher_plugin.virtual_nodes or theirs.nodes + theirs.spares > 1
    fitting = fitting_queues(stage.model_copy(update={"nodes": 2}))
    return stage.queue in fitting if stage.queue else any(site.queues[name].automatic for name in fitting)
