"""Keeps what a job's set-up did to the environment from reaching the jobs that it submits.

Slurm and the local scheduler give a job its submitter's variables. That is how a token reaches every job
without being stored, and it would also pile one set-up on another. So the supervisor compares its environment
with the one that its script began with, and exports the shell lines that take the difference back. The next
job's script runs them first. The scheduler's clients keep the whole environment, which they may need.

The lines can hold secrets. They live only in variables, and the stage's command does not get them.
"""

import logging
import os
import re
import stat
from collections.abc import Iterator, Mapping

from campaign.base.disk import make_folder
from campaign.base.files import exists
from campaign.base.storage import optional
from campaign.chain.job_setup import UNDO_PREFIX
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion
from campaign_providers.environment import in_local_job
from campaign_providers.script import quote

_PART_CHARACTERS = 20_000  # Linux starts no program that has a variable of more than 128 KiB
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_FUNCTION = re.compile(r"BASH_FUNC_(.+)(?:%%|\(\))")
_KEPT_BY_BASH = {"_", "PWD", "OLDPWD", "SHLVL", "SHELLOPTS", "BASHOPTS"}
_SET_BY_SCHEDULERS = re.compile(
    r"(SLURMD?|PBS)_.*|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|TMPDIR|HOSTNAME|NCPUS"
)

log = logging.getLogger(__name__)


def export_undo(run: RunDir, version: StageVersion) -> None:
    """Call this once, before the job starts a thread or submits anything."""
    before = _environment_at_start()
    if before is None:
        _pin_loaded_modules(run, version)
        lines = [*undo_lines(guess_start(version, os.environ), os.environ), *_unload_lines(version)]
    else:
        lines = list(undo_lines(before, os.environ))
    for name in [name for name in os.environ if name.startswith(UNDO_PREFIX)]:
        del os.environ[name]
    script = "; ".join(lines)
    for number, start in enumerate(range(0, len(script), _PART_CHARACTERS)):
        os.environ[f"{UNDO_PREFIX}{number:04}"] = script[start : start + _PART_CHARACTERS]


def undo_lines(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    """Bash commands that turn the variables and exported functions of `after` into those of `before`."""
    for name in sorted({*before, *after} - _KEPT_BY_BASH):
        old, new = before.get(name), after.get(name)
        if old == new:
            continue
        if function := _FUNCTION.fullmatch(name):
            named = quote(function[1])
            yield f"unset -f {named}" if old is None else f"eval {named} {quote(old)}; export -f {named}"
        elif _VARIABLE.fullmatch(name):
            line = f"unset -v {name}" if old is None else f"export {name}={quote(old)}"
            if in_local_job() or not _SET_BY_SCHEDULERS.fullmatch(name):
                yield line
            elif new is not None:  # a value that the scheduler gives the next job has to stay
                yield f'[ "${{{name}-}}" != {quote(new)} ] || {line}'


def _environment_at_start() -> dict[str, str] | None:
    """What `campaign_start` has sent. None if the job's script is of an earlier release."""
    descriptor = os.environ.pop("CAMPAIGN_START_FD", None)
    if descriptor is None:
        return None
    try:
        if not stat.S_ISFIFO(os.fstat(int(descriptor)).st_mode):
            raise ValueError("the set-up has reused its pipe's descriptor")
        with open(int(descriptor), "rb") as pipe:
            entries = os.fsdecode(pipe.read()).split("\0")
    except (OSError, ValueError) as error:
        log.warning("Cannot read the environment that the job began with: %s", error)
        return None
    return dict(entry.split("=", 1) for entry in entries if "=" in entry) or None


def guess_start(version: StageVersion, after: Mapping[str, str]) -> dict[str, str]:
    """The environment before the set-up, as far as the site's `env` and plain `export` lines show it."""
    site, before = version.stage.site, {**after, **version.base_env}
    exports = re.findall(r"(?m)(?:^|;|&&)\s*export (\w+)=(\"[^\"]*\"|[^\s;]*)", "\n".join(site.setup))
    for name, written in reversed(exports):
        if name in version.base_env or name not in before:
            continue
        parts = re.split(rf"\$(?:{name}\b|\{{{name}(?::?-)?\}})", written.strip("\"'"))
        if len(parts) == 2:  # each job so far has added to it
            head, tail = (re.escape(os.path.expandvars(part)) for part in parts)
            before[name] = re.sub(rf"\A(?:{head})*|(?:{tail})*\Z", "", before[name])
        if not before[name] or name not in written:
            del before[name]
    return {name: value for name, value in before.items() if name in version.base_env or name not in site.env}


def _site_modules(version: StageVersion) -> dict[str, str]:
    """The version that is loaded of each of the site's modules."""
    loaded = os.environ.get("LOADEDMODULES", "").split(":")
    names = " ".join(version.stage.site.modules).split()
    return {name: each for name in names for each in loaded if f"{each}/".startswith(f"{name}/")}


def _unload_lines(version: StageVersion) -> Iterator[str]:
    for module in reversed(_site_modules(version).values()):
        yield 'type module >/dev/null 2>&1 || . "$MODULESHOME/init/bash"'
        yield f"module unload {quote(module)} >/dev/null 2>&1"


def _pin_loaded_modules(run: RunDir, version: StageVersion) -> None:
    """Do what a newer script would have done as it loaded them."""
    pins = run.module_pins(version.stage.name, version.generation)
    with optional("pin the modules' versions"):
        if (modules := _site_modules(version)) and not exists(pins):
            make_folder(pins.parent)
            pins.write_text("".join(f"{name} {loaded}\n" for name, loaded in modules.items()))
