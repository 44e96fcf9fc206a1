"""A request as a qsub script."""

import math
import re

from campaign_providers.jobs import JobRequest, Refused
from campaign_providers.script import directive_value, is_plain, job_script
from campaign_providers.umask import own_umask


def qsub_script(request: JobRequest) -> str:
    # Of two options the last counts, so ours follow the site's. Of two resources the first does.
    for line in request.directives:
        if clash := re.search(r"(?:-l\s*|,)['\"]?(select|nodes|walltime)=", line):
            raise Refused(
                f"a directive cannot set {clash[1]}; use nodes, select and walltime instead: {line!r}"
            )
    lines = [] if any("place=" in line for line in request.directives) else ["-l place=scatter:excl"]
    if request.mail:
        lines += ["-m a", f"-M {directive_value(request.mail)}"]  # our own qdel of a successor is no abort
    lines += request.directives
    # The script writes the log itself. PBS gets a file of its own, which it may overwrite when the job ends.
    own_output = f"{request.log.absolute()}.pbs"
    lines += [
        f"-N {request.name}",
        f"-l select={select(request)}",
        f"-l {_time_limits(request)}",
        "-r n",
        "-j oe",
        "-k doe",
        f"-W umask={own_umask() if request.umask is None else request.umask:04o}",  # PBS's own is 077
        f"-o {own_output if is_plain(own_output) else '/dev/null'}",
    ]
    if request.survive_node_loss:
        lines.append("-W tolerate_node_failures=all")
    if request.queue:
        lines.append(f"-q {directive_value(request.queue)}")
    if request.account:
        lines.append(f"-A {directive_value(request.account)}")
    if request.after:
        lines.append(f"-W depend=afterany:{directive_value(request.after)}")
    return job_script(request, "#PBS", lines)


def select(request: JobRequest) -> str:
    """One more node for each excluded host. Where there is a machine to ask, `sizing.py` decides."""
    wanted = request.nodes + len(set(request.exclude))
    nodes = max(request.nodes, min(wanted, request.max_nodes or wanted))
    return ":".join(filter(None, (str(nodes), request.select.strip(": "))))


def _time_limits(request: JobRequest) -> str:
    """A job with `min_walltime` shrinks to fit: the scheduler sets its `walltime` as it starts it."""
    if request.min_walltime and request.min_walltime < request.walltime:
        return f"min_walltime={_walltime(request.min_walltime)},max_walltime={_walltime(request.walltime)}"
    return f"walltime={_walltime(request.walltime)}"


def _walltime(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"
