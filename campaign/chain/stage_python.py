"""The Python that a stage's command runs, for programs of ours that have to see what its trainer sees."""

import itertools
import logging
import os
import re
import shlex
import string
import sys
from collections.abc import Mapping

from campaign.spec.stage import Stage

_PYTHON = re.compile(r"python[\d.]*")
_PYTHON_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")  # each lies beside its Python

log = logging.getLogger(__name__)


def stage_python(stage: Stage, env: Mapping[str, str]) -> str:
    """The first Python that the command names, or else `python` on the stage's PATH."""
    if stage.command is None:
        return stage.site.python or sys.executable
    for word in _words(stage.command, env):
        folder, program = os.path.split(word)
        if re.match(r"\w+=|-", word):
            continue
        if _PYTHON.fullmatch(program):
            return word
        if folder and program in _PYTHON_LAUNCHERS:
            return os.path.join(folder, "python")
    return "python"


def command_variables(stage: Stage, env: Mapping[str, str]) -> dict[str, str]:
    """Those that the command sets before its first program, as in `NCCL_DEBUG=INFO python train.py`."""
    words = _words(stage.command, env) if isinstance(stage.command, str) else []
    found = (re.fullmatch(r"([A-Za-z_]\w*)=([^$`;]*)", word) for word in words)
    return {match[1]: match[2] for match in itertools.takewhile(bool, found) if match}


def _words(command: str | tuple[str, ...], env: Mapping[str, str]) -> list[str]:
    if not isinstance(command, str):
        return list(command)
    try:
        words = shlex.split(command, comments=True)
    except ValueError as error:
        log.debug("Cannot split the command as a shell would: %s", error)
        words = command.split()
    return [os.path.expanduser(string.Template(word).safe_substitute(env)) for word in words]
