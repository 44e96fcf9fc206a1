"""The doctor's verdict as JSON and as text. It is meant for a bug report, so secrets are taken out."""

import importlib.metadata
import logging
import os
import platform
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from campaign.base.disk import Record
from campaign.doctor.checks import CheckResult, Examination
from campaign.spec.queues import choose_queue

LONGEST_LINE = 400
HIDDEN = "[hidden]"

_SECRET_NAME = r"[\w-]*(?:token|secret|passw|credential|api.?key|access.?key|_key\b|webhook|cookie)[\w-]*"
_SECRETS = (
    re.compile(r"(://)[^/\s@]+(?=@)"),
    re.compile(
        rf"""(\b{_SECRET_NAME}["']?\s*[=:]\s*|--{_SECRET_NAME}\s+|\bBearer\s+)("[^"]*"|'[^']*'|\S+)""", re.I
    ),
    re.compile(r"()\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-)[\w-]{16,}"),
)
_VERSION_COMMANDS = {"slurm": "sbatch", "pbs": "qsub"}

log = logging.getLogger(__name__)


def scrub(text: str, *environments: Mapping[str, str]) -> str:
    """Without the values of variables that are named like secrets, and what looks like one."""
    values = {
        value
        for env in environments
        for name, value in env.items()
        if len(value) >= 6 and re.fullmatch(_SECRET_NAME, name, re.I)
    }
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    text = text[: 4 * LONGEST_LINE]
    for pattern in _SECRETS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return " ".join(text.split())[:LONGEST_LINE]


def make_verdict(seen: Examination, results: Sequence[CheckResult]) -> Record:
    """What cannot be tried here is listed apart, so that `ok` means that every one of `checks` is."""
    stage = seen.stage

    def clean(text: str) -> str:
        return scrub(text, os.environ, stage.site.env, stage.env)

    checks = [
        {
            "name": result.name,
            "ok": None if result.outcome == "blocked" else result.outcome == "ok",
            "detail": clean(result.detail),
            "figure": clean(result.figure),
            "log": [clean(line) for line in result.log],
            "next": result.next_step,
        }
        for result in results
        if result.outcome != "impossible"
    ]
    return {
        "site": stage.site.name,
        "ok": all(check["ok"] for check in checks),
        "stack": {name: clean(value) for name, value in _stack(seen).items() if value},
        "checks": checks,
        "not_tried": [
            {"name": result.name, "detail": clean(result.detail)}
            for result in results
            if result.outcome == "impossible"
        ],
    }


def _stack(seen: Examination) -> dict[str, str | None]:
    stage, site = seen.stage, seen.stage.site
    found = seen.reports[0]["environment"] if seen.reports else {}
    return {
        "campaign": f"{importlib.metadata.version('parsl-campaign')} on Python {platform.python_version()}",
        "system": platform.platform(),
        "site": site.name,
        "scheduler": _scheduler_version(site.scheduler) or site.scheduler,
        "queue": choose_queue(stage)[0],
        "launcher": " ".join([site.launcher, *site.launcher_args]),
        "cpu_bind": site.cpu_bind,
        "size": f"nodes: {stage.nodes}, ranks_per_node: {stage.ranks_per_node}",
        "python": f"{found['version']}, {found['python']}" if found else None,
        "torch": next((report["torch"] for report in seen.reports if "torch" in report), None),
        "modules": found.get("LOADEDMODULES", " ".join(site.modules)).replace(":", " "),
    }


def _scheduler_version(scheduler: str) -> str | None:
    if scheduler not in _VERSION_COMMANDS:
        return None
    command = [_VERSION_COMMANDS[scheduler], "--version"]
    try:
        said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        log.debug("Cannot ask %s for its version: %s", scheduler, error)
        return None
    version = re.search(r"\d+\.\d\S*", said.stdout.decode(errors="replace"))
    return f"{scheduler} {version[0]}" if version else None


def verdict_lines(verdict: Record) -> Iterator[str]:
    yield from (f"{name:<9} {value}" for name, value in verdict["stack"].items())
    yield ""
    for check in verdict["checks"]:
        word = {True: "ok", False: "FAILED", None: "not tried"}[check["ok"]]
        said = "; ".join(filter(None, (check["figure"], check["detail"])))
        yield f"{word:<9} {check['name']}{': ' if said else ''}{said}"
        yield from (f"{'':<9} | {line}" for line in check["log"])
        if check["next"]:
            yield f"{'':<9} Next: {check['next']}."
    yield from (f"not tried {check['name']}: {check['detail']}" for check in verdict["not_tried"])
    outcomes = [check["ok"] for check in verdict["checks"]]
    not_tried = outcomes.count(None) + len(verdict["not_tried"])
    yield ""
    yield f"{outcomes.count(True)} ok, {outcomes.count(False)} failed, {not_tried} not tried."
