"""Chooses which of a command's processes get the stage's signal: the trainers, and not what surrounds them.

A data-loader worker that gets SIGTERM dies, and takes its trainer along. A launcher such as torchrun answers
it by killing its ranks. A shell with no trap dies of it, which ends the attempt in the middle of the save.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from typing import NamedTuple

from campaign.node import processes
from campaign.node.rank_process import RankProcess

_SHELLS = {"bash", "sh", "dash", "zsh", "ksh"}
_WORKER_NAME = "pt_data_worker"  # torch's name for a data loader's process
# These start ranks on this node alone, so they need not pass a signal on, as mpirun or srun has to.
# pt_elastic is torch's name for any process that has become torchrun.
_LAUNCHERS = {
    *("pt_elastic", "torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate.commands.launch", "deepspeed", "deepspeed.launcher.launch", "trl"),
    *("timeout", "uv", "conda"),
}


class Candidate(NamedTuple):
    """One process of the command."""

    pid: int
    parent: int
    catches: bool = False  # it has a handler for the signal
    is_launcher: bool = False
    is_shell: bool = False
    is_worker: bool = False
    is_python: bool = False  # it reports to the agent, which a fork does not
    is_rank: bool = False  # it has joined a process group
    awaits_child: bool = False  # as a wrapper does


def describe(pid: int, table: processes.Table, number: int, python: RankProcess | None) -> Candidate:
    """`number` is the signal. `python` is what the process has told its agent, if anything."""
    is_python, is_rank = python is not None, bool(python and python.groups)
    name, words = processes.name(pid), processes.arguments(pid)
    program = next((os.path.basename(word) for word in words[1:] if not word.startswith("-")), "")
    is_shell = bool(words) and os.path.basename(words[0]) in _SHELLS
    # With an EXIT trap, bash catches every deadly signal, only to run that trap and die.
    has_exit_trap = is_shell and processes.catches(pid, signal.SIGVTALRM)
    return Candidate(
        pid,
        table[pid].parent,
        catches=processes.catches(pid, number),
        is_launcher=has_exit_trap
        or (not is_rank and (name in _LAUNCHERS or (is_python and program in _LAUNCHERS))),
        is_shell=is_shell,
        is_worker=name == _WORKER_NAME,
        is_python=is_python,
        is_rank=is_rank,
        awaits_child=bool(python.awaits(table)) if python else processes.sleeps_in(pid) == "do_wait",
    )


def choose(candidates: Sequence[Candidate]) -> list[int]:
    """Those to signal, from all the command's processes with parents first.

    They are the ones that handle the signal, less launchers and the trainers' helpers. If there are none, a
    launcher that handles it may pass it on. Failing that it goes to all, since it is then meant to end them.
    """
    by_pid = {candidate.pid: candidate for candidate in candidates}
    helpers: set[int] = set()
    for candidate in candidates:
        parent = by_pid.get(candidate.parent)
        is_under_trainer = parent and (parent.pid in helpers or _takes_it_for(parent, candidate))
        if candidate.is_worker or (is_under_trainer and not candidate.is_rank):
            helpers.add(candidate.pid)
    rest = [candidate for candidate in candidates if candidate.pid not in helpers]
    catching = [candidate for candidate in rest if candidate.catches]
    trainers = [candidate for candidate in catching if not candidate.is_launcher]
    return [candidate.pid for candidate in trainers or catching or rest]


def _takes_it_for(parent: Candidate, child: Candidate) -> bool:
    """Whether the parent is a trainer, and so the child its helper."""
    if parent.is_rank:
        return True
    if not parent.catches or parent.is_launcher or parent.is_shell or parent.awaits_child:
        return False
    return parent.is_python or not child.is_python  # another kind of program around a Python is a wrapper
