"""What the PBS stand-in's commands print. tests/providers/test_pbs_stand_in.py holds them to real replies."""

import getopt
import json
import os
import re
import shlex
import time
from pathlib import Path

from tests.support.pbs_server import Job

_QSUB_OPTIONS = "A:M:N:S:W:hj:k:l:m:o:q:r:"


class Failure(Exception):
    """An exit code and a message."""


def answer(server, argv, cwd="/", on_node=False, user=None):
    """The exit code, stdout and stderr of one command."""
    name, *arguments = argv
    if on_node and not server.switches.clients_on_nodes:
        return 127, "", f"bash: {name}: command not found\n"
    if server.switches.outage:
        out = _json() if name == "qstat" and "json" in arguments else ""
        words = {
            "qdel": "Couldn't connect to cluster: pbs-01",
            "pbsnodes": "pbsnodes: cannot connect to server pbs-01, error=15010",
        }.get(name, f"{name}: cannot connect to server pbs-01 (errno=15010)")
        return {"qstat": 255, "pbsnodes": 1}.get(name, 162), out, f"Connection refused\n{words}\n"
    with server.lock:
        server.calls.append(argv)
        server.caller = os.getuid() if user is None else user
        try:
            reply = COMMANDS[name](server, arguments, Path(cwd))
        except getopt.GetoptError as error:
            reply = 2, "", f"{name}: invalid option -- '{error.opt}'\n"
        except Failure as failure:
            reply = failure.args[0], "", f"{name}: {failure.args[1]}\n"
    while server.switches.frozen and not server.closed.wait(0.05):
        pass
    return reply


def qsub(server, arguments, cwd):
    given, (path,) = getopt.getopt(arguments, _QSUB_OPTIONS)
    script = (cwd / path).read_bytes()
    job = Job(f"{len(server.jobs) + 1}.pbs-01", Path(path).name, {}, owner=server.caller)
    for option, value in _directives(script.decode(errors="replace")) + given:
        if option == "-l":
            first_counts = (option, value) not in given  # among directives; the command line beats them
            job.resources = (
                _resources(value) | job.resources if first_counts else job.resources | _resources(value)
            )
        elif option == "-W" and value.startswith("depend=afterany:"):
            job.after = value.partition(":")[2]
        elif option == "-W" and value.startswith("umask="):
            job.umask = int(value.partition("=")[2], 8)
        elif option == "-N":
            job.name = value
        else:
            job.options[option[1]] = value
    if not re.fullmatch(r"[\w.+-]{1,230}", job.name, re.ASCII):
        raise Failure(2, "illegal -N value")
    if job.options.get("q") == "nosuch":
        raise Failure(170, "Unknown queue")
    if server.switches.refusal:
        raise Failure(32, server.switches.refusal)
    _check_size(server, job)
    for limit, states, words in (
        (None if server.switches.routing else server.switches.max_queued, "QHR", ""),
        (server.switches.queued_jobs_threshold, "QH", " of jobs in 'Q' state"),
    ):
        if limit is not None and sum(other.state in states for other in server.jobs.values()) >= limit:
            raise Failure(38, f"would exceed queue generic's per-user limit{words}")
    server.enqueue(job, script)
    return 0, f"{job.id}\n", ""


def _directives(script):
    options = []
    for line in script.splitlines():
        if line.startswith("#PBS"):
            options += getopt.getopt(shlex.split(line[4:]), _QSUB_OPTIONS)[0]
        elif line.strip() and not line.startswith("#"):
            break
    return options


def _resources(text):
    return dict(pair.split("=", 1) for pair in text.split(","))


def _check_size(server, job):
    if job.nodes > (server.switches.max_nodes or job.nodes):
        raise Failure(188, "Job violates queue and/or server resource limits")


def qstat(server, arguments, cwd):
    options, ids = getopt.getopt(arguments, "xfEF:")
    options = dict(options)
    jobs, code, err = [], 0, ""
    for job_id in ids or [job.id for job in server.jobs.values() if job.state != "F" or "-x" in options]:
        job, full_id = server.lookup(job_id), f"{job_id.partition('.')[0]}.pbs-01"
        if "-x" in options and not server.switches.history:
            err += f"qstat: PBS is not configured to maintain job history {full_id}\n"
        elif not job:
            code, err = 153, err + f"qstat: Unknown Job Id {full_id}\n"
        elif job.state == "F" and "-x" not in options:
            code = 35
            err += f"qstat: {full_id} Job has finished, use -x or -H to obtain historical job information\n"
        elif server.switches.shows_others_jobs or job.owner == server.caller:
            jobs.append(job)
    if "-F" not in options:
        return code, "".join(map(_text, jobs)), err
    shown = jobs[:1] if ids and "-E" not in options else jobs  # a real fault of OpenPBS
    return code, _json(Jobs={job.id: _attributes(job) for job in shown}), err


def _attributes(job):
    attributes = {
        "Job_Name": job.name,
        "job_state": job.state,
        "queue": job.options.get("q", "workq"),
        "depend": job.after and f"afterany:{job.after}@pbs-01",
        "Hold_Types": job.holds,
        "Rerunable": str(job.options.get("r") != "n"),
        "Resource_List": {"nodect": job.nodes, **job.resources},
        "ctime": time.ctime(job.submitted),
        "etime": time.ctime(job.submitted) if job.is_routed and job.state != "H" else None,
        "obittime": job.ended and time.ctime(job.ended),
        "stime": job.started and time.ctime(job.started),
        "substate": job.substate,
        "comment": job.comment,
        "Exit_status": job.exit_status,
    }
    return {key: value for key, value in attributes.items() if value is not None}


def _text(job):
    lines = [f"Job Id: {job.id}"]
    for key, value in _attributes(job).items():
        pairs = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        lines += ["\n\t".join(re.findall(".{1,78}", f"    {k} = {v}")) for k, v in pairs.items()]
    return "\n".join(lines) + "\n\n"


def _json(**groups):
    head = {"timestamp": int(time.time()), "pbs_version": "23.06.06", "pbs_server": "pbs-01"}
    return json.dumps(head | {key: group for key, group in groups.items() if group}, indent="\t") + "\n"


def _live(server, job_id):
    job, full_id = server.lookup(job_id), f"{job_id.partition('.')[0]}.pbs-01"
    if not job:
        raise Failure(153, f"Unknown Job Id {full_id}")
    if job.state == "F":
        raise Failure(35, f"Job has finished {full_id}")
    if server.caller not in (job.owner, 0):
        raise Failure(159, f"Unauthorized Request  {full_id}")
    return job


def qalter(server, arguments, cwd):
    options, (job_id,) = getopt.getopt(arguments, "A:l:m:W:")
    job, options = _live(server, job_id), dict(options)
    if "-m" in options:
        job.options["m"] = options["-m"]
        return 0, "", ""
    if "-W" in options:  # `depend=""` removes the dependency
        job.after = options["-W"].partition(":")[2] or None
        if job.is_routed:
            server.register_dependency(job)
        return 0, "", ""
    resources = _resources(options["-l"])
    if job.state == "R" and "select" in resources:
        raise Failure(167, f"Cannot modify attribute while job running  Resource_List.select {job.id}")
    _check_size(server, Job(job.id, job.name, resources))
    job.resources |= resources
    return 0, "", ""


def qselect(server, arguments, cwd):
    name = dict(getopt.getopt(arguments, "N:")[0]).get("-N")
    jobs = [job for job in server.jobs.values() if job.state != "F" and name in (job.name, None)]
    return 0, "".join(f"{job.id}\n" for job in jobs), ""


def pbsnodes(server, arguments, cwd):
    short = {host.partition(".")[0]: host for host in server.switches.hosts}
    down = [s for s, host in short.items() if host in server.switches.down]
    if "-l" in arguments:
        return 0, "".join(f"{s:20} state-unknown,down node down: communication closed\n" for s in down), ""
    nodes = {
        s: {"Mom": host, "state": "down" if s in down else "free", "resources_available": {"host": s}}
        for s, host in short.items()
    }
    return 0, _json(nodes=nodes), ""


def _for_each_job(action):
    def command(server, ids, cwd):
        for job_id in ids:
            action(server, _live(server, job_id))
        return 0, "", ""

    return command


COMMANDS = {
    **{command.__name__: command for command in (qsub, qstat, qalter, qselect, pbsnodes)},
    "qdel": _for_each_job(lambda server, job: server.delete(job)),
    "qhold": _for_each_job(lambda server, job: server.hold(job)),
    "qrls": _for_each_job(lambda server, job: server.lift(job, "u")),
}
