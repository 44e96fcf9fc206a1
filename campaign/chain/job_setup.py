"""The lines that a job script runs around its site's set-up. `job_setup.sh` defines what they call."""

import logging
import os
import re
import sys
from pathlib import Path

from campaign.base.permissions import is_forbidden
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion, SubmitterEnvironment
from campaign_providers.jobs import SetupHooks
from campaign_providers.script import quote

UNDO_PREFIX = "CAMPAIGN_UNDO_"  # of the variables with which a job takes back its submitter's set-up

_FUNCTIONS = Path(__file__).with_suffix(".sh")

log = logging.getLogger(__name__)


def setup_hooks(run: RunDir, version: StageVersion, slot: int) -> SetupHooks:
    stage, site = version.stage, version.stage.site
    submitter = version.submitter or _guess_submitter(version)
    python_env = submitter.python_env
    if python_env and is_forbidden(Path(python_env, "bin"), os.X_OK):  # a teammate's, so ours stands in
        python_env = sys.prefix
    settings = {"python_env": python_env, "threads": submitter.threads}
    if "ompthreads=" not in site.select:  # with that, the scheduler's thread count is the user's
        settings["cpus_variable"] = site.scheduler_plugin.cpus_variable
    if site.modules or site.module_paths or site.setup:
        settings |= {
            "pins": str(run.module_pins(stage.name, version.generation)),
            "submitter_modules": ":".join(submitter.modules),
            "earlier_modules": ":".join(submitter.earlier_modules),
            "modules_home": submitter.modules_home,
            "module_path": submitter.module_path,
        }
    job = (sys.executable, str(run.path), stage.name, str(slot))
    return SetupHooks(
        first=(
            f". {quote(str(_FUNCTIONS))}",
            *(f"campaign_{name}={quote(value)}" for name, value in settings.items() if value),
            f"campaign_job=({' '.join(map(quote, job))})",
            "campaign_start",
        ),
        before=("campaign_before_setup",),
        after=("trap - DEBUG", "campaign_after_setup", "trap - EXIT"),
    )


def _guess_submitter(version: StageVersion) -> SubmitterEnvironment:
    """An earlier release stored only the PATH, which shows a virtual environment that was active.

    That release let a module's Python win, so a run may rely on the module's packages. Only an
    environment that sees those too may go in front of it.
    """
    for folder in map(Path, version.base_env.get("PATH", "").split(os.pathsep)):
        if os.access(folder / "python3", os.X_OK):
            prefix = folder.parent
            return SubmitterEnvironment(python_env=str(prefix) if sees_system_packages(prefix) else None)
    return SubmitterEnvironment()


def sees_system_packages(prefix: Path) -> bool:
    """Whether it is a virtual environment that also has the packages of the Python that it was made from."""
    try:
        config = (prefix / "pyvenv.cfg").read_bytes()
    except OSError as error:
        log.debug("%s is not taken for a virtual environment: %s", prefix, error)
        return False
    return bool(re.search(rb"(?im)^include-system-site-packages\s*=\s*true", config))
