"""Writes the crontab or scrontab entry that repairs a campaign, and says whether its site needs one.

A timer starts with almost no environment, so the entry names all that it needs by absolute path.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from campaign.base.disk import Record
from campaign.spec.queues import choose_queue, directive_value
from campaign.spec.requests import may_chain
from campaign.spec.site import Site
from campaign.spec.stage import Plan, Stage

SCHEDULE = "*/15 * * * *"
LONGEST_CRON_COMMAND = 998  # characters; Vixie cron and its descendants cut or refuse a longer one

_SYSTEM_PATH = ("/usr/bin", "/bin")
_CARRIED = ("USER", "PYTHONUSERBASE", "CAMPAIGN_SCHEDULER_TIMEOUT")


def repair_timer(plan: Plan, arguments: Sequence[str]) -> Record:
    """`arguments` are those of `campaign run` that name the campaign, with absolute paths."""
    stages = list(plan.running.values())
    site = stages[0].site
    mail = next(filter(None, (stage.notify.mail for stage in stages)), None)
    words = ["/usr/bin/env", *_variables(site), sys.executable, "-P", "-m", "campaign", "run"]
    command = " ".join(map(_quote, [*words, *arguments, "--repair", "--quiet"]))
    header = _scrontab_header(plan.name, site, mail) if site.scrontab else []
    if mail and not site.scrontab:
        header = [f"MAILTO={mail}"]
    problem = None
    if not command.isprintable():
        problem = "a path or a value holds a character that a timer's table cannot"
    elif not site.scrontab and len(command) > LONGEST_CRON_COMMAND:
        problem = "its command is too long for cron: put that in a script, and have cron run the script"
    return {
        "table": "scrontab" if site.scrontab else "crontab",
        "needed": list(dict.fromkeys(reason for stage in stages for reason in _reasons(stage))),
        "entry": "\n".join([*header, f"{SCHEDULE} {command}"]),
        "problem": problem,
    }


def _reasons(stage: Stage) -> Iterator[str]:
    """Why the stage's jobs cannot be relied on to keep the campaign going by themselves."""
    name, queue = choose_queue(stage)
    if not may_chain(stage):
        yield "jobs may not submit others"
    elif queue.max_jobs == 1:
        yield f"the queue {name} has no room for a successor"
    if reason := stage.site.scheduler_plugin.needs_timer:
        yield reason
    elif stage.site.scrontab:
        yield "nothing else would see a job that can never start"
    if any(source.kind == "globus" for source in stage.inputs.values()):
        yield "no job fetches an input from Globus"


def _scrontab_header(campaign: str, site: Site, mail: str | None) -> list[str]:
    """A quiet repair exits 1 once for each new alarm, which is when Slurm sends its mail."""
    options = list(site.scrontab)
    if account := site.account or directive_value(site, "-A", "--account"):
        options.append(f"--account={shlex.quote(account)}")
    options += [
        f"--job-name={campaign}-repair",
        "--time=00:10:00",
        f"--output={campaign}-repair.log",
        "--open-mode=append",
    ]
    if mail:
        options += ["--mail-type=FAIL", f"--mail-user={mail}"]
    return [f"#SCRON {option}" for option in options]


def _variables(site: Site) -> list[str]:
    """What this Python and the scheduler's clients need of the present environment. It holds no secret."""
    plugin = site.scheduler_plugin
    client = shutil.which(plugin.submit_command) if plugin.submit_command else None
    clients = [os.path.dirname(os.path.abspath(client))] if client else []
    installations = [sys.base_prefix, sys.prefix, *map(os.path.dirname, clients)]
    modules = [file for each in list(sys.modules.values()) if (file := getattr(each, "__file__", None))]
    paths = {
        "PATH": list(dict.fromkeys([*clients, *_SYSTEM_PATH])),
        "PYTHONPATH": [entry for entry in _entries("PYTHONPATH") if any(_holds(entry, m) for m in modules)],
        "LD_LIBRARY_PATH": [
            entry for entry in _entries("LD_LIBRARY_PATH") if any(_holds(top, entry) for top in installations)
        ],
    }
    values = {name: os.pathsep.join(entries) for name, entries in paths.items()}
    values |= {name: os.environ.get(name, "") for name in (*_CARRIED, *plugin.client_variables)}
    return [f"{name}={value}" for name, value in values.items() if value]


def _entries(variable: str) -> list[str]:
    return [os.path.abspath(entry) for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def _holds(folder: str, path: str) -> bool:
    return Path(path).is_relative_to(folder)


def _quote(word: str) -> str:
    """One word for `sh`, whether or not cron has read it first.

    Cron ends a command at a bare `%` and halves doubled backslashes, so each gets a quote beside it.
    """
    quoted = shlex.quote(word)
    if not quoted.startswith("'"):
        return quoted.replace("%", r"\%")
    return quoted.replace("\\", "\\''").replace("%", r"'\%'")
