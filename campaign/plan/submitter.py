"""What a plan keeps of the shell that wrote it, so that a job gets it whoever submits that job.

These are search paths, names and a thread count. Other variables may be secrets, and are never stored.
"""

import functools
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from campaign.chain.job_setup import sees_system_packages
from campaign.journal.stage_version import SubmitterEnvironment

MODULE_SHOW_SECONDS = 30

log = logging.getLogger(__name__)


def carried_variables() -> dict[str, str]:
    """The search paths that a job gets from whoever wrote its plan."""
    paths = {name: os.environ.get(name) for name in ("PATH", "PYTHONPATH")}
    return {
        name: os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
        for name, path in paths.items()
        if path
    }


def submitter_environment(earlier: SubmitterEnvironment | None = None) -> SubmitterEnvironment:
    """That of this process. Module versions that an `earlier` plan has pinned go before its own."""
    loaded = _loaded_modules()
    pinned = tuple(dict.fromkeys((*earlier.earlier_modules, *earlier.modules))) if earlier else ()
    threads = os.environ.get("OMP_NUM_THREADS")
    set_by_pbs = "PBS_JOBID" in os.environ and threads == os.environ.get("NCPUS")
    own = (str(prefix) for prefix in _python_environments() if not _belongs_to_a_module(prefix))
    return SubmitterEnvironment(
        python_env=next(own, None),
        modules=loaded,
        earlier_modules=() if pinned == loaded else pinned,
        modules_home=os.environ.get("MODULESHOME") or (earlier.modules_home if earlier else None),
        module_path=os.environ.get("MODULEPATH") or (earlier.module_path if earlier else None),
        threads=None if set_by_pbs else threads,
    )


def _loaded_modules() -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get("LOADEDMODULES", "").split(":")))


def _python_environments() -> Iterator[Path]:
    """The virtual and conda environments that the user may mean by `python`, the likeliest first."""
    folders = [Path(folder) for folder in carried_variables().get("PATH", "").split(os.pathsep)]
    pythons = (folder / name for folder in folders for name in ("python", "python3"))
    first = next((python.parents[1] for python in pythons if os.access(python, os.X_OK)), None)
    active = (Path(os.environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if name in os.environ)
    for prefix in (first, *active):
        if prefix and prefix / "bin" in folders and _is_chosen_environment(prefix):
            yield prefix
    # One that was made over a module's Python has all that the module has, so it needs no activation.
    if sees_system_packages(Path(sys.prefix)):
        yield Path(sys.prefix)


def _is_chosen_environment(prefix: Path) -> bool:
    """Conda's base is active in every shell of many users, so it counts only if we are installed in it."""
    if os.path.exists(prefix / "condabin"):
        return prefix == Path(sys.prefix)
    return os.path.exists(prefix / "pyvenv.cfg") or os.path.exists(prefix / "conda-meta")


def _belongs_to_a_module(prefix: Path) -> bool:
    """Whether a loaded module has activated it. It must then not outlast that module, or shadow another."""
    loaded, mention = _loaded_modules(), re.escape(str(prefix)) + r"(/bin)?/?(?![\w./+-])"
    return bool(loaded and re.search(mention, _show_modules(loaded, os.environ.get("_LMFILES_"))))


@functools.cache
def _show_modules(modules: tuple[str, ...], files: str | None) -> str:
    """What they do to the environment. That can take seconds, so it is asked once for the same `files`."""
    script = 'type module >/dev/null 2>&1 || . "$MODULESHOME/init/bash"; module show "$@" 2>&1'
    try:
        shown = subprocess.run(
            ["bash", "-c", script, "bash", *modules],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=MODULE_SHOW_SECONDS,
        )
    except (OSError, subprocess.SubprocessError) as error:
        log.debug("Cannot ask what the loaded modules do: %s", error)
        return ""
    return os.fsdecode(shown.stdout)
