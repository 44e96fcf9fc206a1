"""A request as an sbatch script."""

import math
import re

from campaign_providers.jobs import JobRequest, Refused
from campaign_providers.script import directive_value, is_plain, job_script


def sbatch_script(request: JobRequest) -> str:
    if site_option(request, "--clusters", "-M"):
        raise Refused("jobs sent with --clusters cannot be followed; set SLURM_CLUSTERS in the environment")
    # The last of two directives wins, so the site's own come after defaults and before what a chain needs.
    lines = []
    if not any(re.search(r"(^|\s)(--exclusive|--oversubscribe|-s)\b", line) for line in request.directives):
        lines.append("--exclusive")
    if request.mail:  # neither a hand-over, which exits 0, nor a cancelled successor counts as failed
        lines += ["--mail-type=FAIL", f"--mail-user={directive_value(request.mail)}"]
    lines += request.directives
    log = str(request.log.absolute())
    lines += [
        f"--job-name={request.name}",
        f"--nodes={request.nodes}",
        f"--time={_time_limit(request.walltime)}",
        f"--output={log if is_plain(log) else '/dev/null'}",
        "--open-mode=append",
        "--no-requeue",
    ]
    if request.min_walltime and request.min_walltime < request.walltime:
        lines.append(f"--time-min={_time_limit(request.min_walltime)}")
    if request.survive_node_loss:
        lines.append("--no-kill")
    if request.queue:
        lines.append(f"--partition={directive_value(request.queue)}")
    if request.account:
        lines.append(f"--account={directive_value(request.account)}")
    if request.after:
        lines.append(f"--dependency=afterany:{directive_value(request.after)}")
    if excluded := exclusion_list(request):
        lines.append(f"--exclude={excluded}")
    return job_script(request, "#SBATCH", lines)


def sbatch_options(request: JobRequest) -> list[str]:
    """What a directive cannot hold: an odd path, where Slurm's own messages should still go."""
    log = str(request.log.absolute())
    if is_plain(log):
        return []
    # A backslash turns Slurm's % patterns off, and is then itself dropped unless doubled.
    return ["--output=" + (log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%"))]


def exclusion_list(request: JobRequest) -> str:
    """Ours and the site's together, since Slurm keeps only one list."""
    hosts = [site_option(request, "--exclude", "-x"), *filter(is_plain, request.exclude)]
    return ",".join(filter(None, hosts))


def site_option(request: JobRequest, long: str, short: str) -> str | None:
    values = re.findall(rf"(?:^|\s)(?:{long}[=\s]\s*|{short}\s*)(\S+)", " ".join(request.directives))
    return values[-1].strip("\"'") if values else None


def _time_limit(seconds: float) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours:02}:{minutes:02}:00"
