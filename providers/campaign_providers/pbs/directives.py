"""A request as a qsub script."""

import math
import re

from campaign_providers.jobs import JobRequest, Refused
from campaign_providers.script import directive_value, is_plain, job_script


def qsub_script(request: JobRequest) -> str:
    # Of two options the last counts, so ours follow the site's. Of two resources the first does.
    for line in request.directives:
        if clash := re.search(r"(?:-l\s*|,)['\"]?(select|nodes|walltime)=", line):
            raise Refused(
                f"a directive cannot set {clash[1]}; use nodes, select and walltime instead: {line!r}"
            )
    lines = [] if any("place=" in line for line in request.directives) else ["-l place=scatter:excl"]
    lines += request.directives
    # The script writes the log itself. PBS gets a file of its own, which it may overwrite when the job ends.
    own_output = f"{request.log.absolute()}.pbs"
    lines += [
        f"-N {request.name}",
        f"-l select={select(request)}",
        f"-l walltime={_walltime(request.walltime)}",
        "-r n",
        "-j oe",
        "-k doe",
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
    """PBS cannot exclude a host, so ask for one more node for each that may turn up."""
    wanted = request.nodes + len(set(request.exclude))
    nodes = max(request.nodes, min(wanted, request.max_nodes or wanted))
    return ":".join(filter(None, (str(nodes), request.select.strip(": "))))


def _walltime(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"
