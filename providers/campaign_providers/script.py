"""The part of a job script that is the same on every scheduler: storage, log, set-up and one `exec`."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping

from campaign_providers.jobs import JobRequest, Refused

_NAME = re.compile(r"[A-Za-z0-9._-]{1,230}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PLAIN = re.compile(r"[A-Za-z0-9._/+-]+")

# Unlike `set -e`, this ignores failures inside sourced files and functions; conda and Lmod have many.
_WATCH_SETUP = """\
campaign_depth=${#BASH_SOURCE[@]}
trap 'campaign_code=$?; if [ "${#BASH_SOURCE[@]}" = "$campaign_depth" ]; then
    echo "job set-up failed with exit $campaign_code: $BASH_COMMAND" >&2; exit "$campaign_code"
fi' ERR"""

# A shell sees an errno only as text. These are the ones of a file system that is away and will be back.
_OUTAGE = (
    "Input/output error|Remote I/O error|Stale.* file handle|.*timed out|Host is down|No such device.*"
    "|.*ransport endpoint.*|Resource temporarily unavailable|Device or resource busy"
)


def is_plain(text: str) -> bool:
    """Whether every scheduler reads this as it is written, in a directive."""
    return bool(_PLAIN.fullmatch(text))


def directive_value(text: str) -> str:
    """A queue, account or job id. Both schedulers honour double quotes there, and expand nothing."""
    if re.search(r"""["'\\]""", text) or not text.isprintable():
        raise Refused(f"a scheduler directive cannot hold quotes, backslashes or line breaks: {text!r}")
    return text if re.fullmatch(r"[\w.,@:/+-]+", text) else f'"{text}"'


def quote(text: str) -> str:
    """One bash word on one line, so that no part of it can pass for a directive."""
    if "\0" in text:
        raise Refused(f"a job cannot be given a NUL character: {text!r}")
    if text.isprintable():
        return shlex.quote(text)
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def job_script(request: JobRequest, marker: str = "", directives: Iterable[str] = ()) -> str:
    _check(request)
    lines = ["#!/bin/bash" if marker else "#!/usr/bin/env bash"]
    for directive in directives:
        if not directive.isprintable():
            raise Refused(f"a directive has to be one line of text: {directive!r}")
        lines.append(f"{marker} {directive}")
    log, workdir = quote(str(request.log.absolute())), quote(str(request.workdir.absolute()))
    enter = f"cd {workdir} || {{ campaign_await_storage; cd {workdir}; }} || exit"
    umask = [] if request.umask is None else [f"umask {request.umask:04o}"]
    lines += ["", *umask, *_await_storage(workdir, log), f"exec >>{log} 2>&1", *request.hooks.first]
    if request.setup:
        lines += [*_define_module(request.setup), *umask]  # a profile may set its own
    lines.append(enter)
    # The job's own PATH stays behind the stored one. It has the site's launcher as that is today.
    lines += [
        line + '"${PATH:+:$PATH}"' if name == "PATH" else line
        for name, line in zip(request.base_env, _exports(request.base_env), strict=True)
    ]
    lines += request.hooks.before
    if request.setup:
        lines += [_WATCH_SETUP, *request.setup, "trap - ERR", enter]
    lines += [*request.hooks.after, *_exports(request.env)]
    lines.append("exec " + " ".join(map(quote, request.command)))
    return "\n".join(lines) + "\n"


def _await_storage(workdir: str, log: str) -> list[str]:
    """A job that died at its start would end the chain, as it has not yet queued a successor."""
    return [
        "campaign_await_storage() {",
        f"    local outage=': ({_OUTAGE})$'",
        f"    while [[ $(LC_ALL=C; {{ cd {workdir} && : >>{log}; }} 2>&1) =~ $outage ]]; do",
        "        sleep 2 || break",
        "    done",
        "}",
        "campaign_await_storage",
    ]


def _check(request: JobRequest) -> None:
    if not _NAME.fullmatch(request.name):
        raise Refused(f"a job's name takes up to 230 letters, digits, `.`, `_` and `-`: {request.name!r}")
    if not request.command:
        raise Refused(f"job {request.name} has no command")
    if request.nodes < 1 or not 0 < request.walltime < float("inf"):
        raise Refused(f"job {request.name} needs at least one node and a positive walltime")


def _exports(env: Mapping[str, str]) -> list[str]:
    for name in env:
        if not _VARIABLE.fullmatch(name):
            raise Refused(f"{name!r} is not a name that a shell can export")
    return [f"export {name}={quote(value)}" for name, value in env.items()]


def _define_module(setup: Iterable[str]) -> list[str]:
    """Read profiles until `module` exists. A login shell would do that too, but would reset PATH."""
    profiles = '"${MODULESHOME:-}/init/bash" /etc/profile'
    if any(re.search(r"\b(module|ml)\s", line) for line in setup):
        profiles += " ~/.bash_profile ~/.profile"
    return [
        f"for campaign_profile in {profiles}; do",
        "    type module >/dev/null 2>&1 && break",
        '    [ -r "$campaign_profile" ] || continue',
        '    campaign_path=$PATH; . "$campaign_profile"',
        '    [ "$PATH" = "$campaign_path" ] || PATH=$campaign_path:$PATH',
        "done",
    ]
