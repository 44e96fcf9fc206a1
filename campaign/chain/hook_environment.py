"""The variables that a hook gets. It may be called from cron, which has none of those that a job has."""

import logging
import os
import re
import subprocess

from campaign.journal.stage_version import StageVersion

EXPORT_SECONDS = 5

_EXPORT = re.compile(r"\s*export\s+([A-Za-z_]\w*)=")

log = logging.getLogger(__name__)


def missing_variables(version: StageVersion) -> dict[str, str]:
    """What the site's `env` and the `export` lines of its `setup` give a job, and this process lacks.

    No other line of `setup` is run, since those are written for a compute node.
    """
    site = version.stage.site
    exports = {found[1]: line for line in site.setup if (found := _EXPORT.match(line)) and "\n" not in line}
    values = _exported(exports) if exports.keys() - os.environ.keys() else {}
    return {name: value for name, value in (values | site.env).items() if name not in os.environ}


def with_frozen_path(path: str, version: StageVersion) -> str:
    """`path`, and then the PATH of whoever ran `campaign run`."""
    entries = [*path.split(os.pathsep), *version.base_env.get("PATH", "").split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(filter(None, entries)))


def _exported(lines: dict[str, str]) -> dict[str, str]:
    printed = " ".join(f'"${name}"' for name in lines)
    script = "\n".join(["{", *lines.values(), "} >/dev/null", f"printf '%s\\0' {printed}"])
    try:
        shell = subprocess.run(
            ["bash", "-c", script], stdin=subprocess.DEVNULL, capture_output=True, timeout=EXPORT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("The hook goes without the variables that `setup` exports: %s", type(error).__name__)
        return {}
    values = map(os.fsdecode, shell.stdout.split(b"\0"))
    return {name: value for name, value in zip(lines, values, strict=False) if value}
