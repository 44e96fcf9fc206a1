"""The types of the two files through which a supervisor starts its agents and shims.

As in `messages`, keys are only ever added. One that an earlier release did not write is optional.
"""

from __future__ import annotations

from typing import Any, TypedDict


class _AgentsFile(TypedDict):
    file: str  # this file's own path; it is deleted when the job ends
    key: str  # that an agent shows the supervisor
    rank_key: str  # that a rank shows its agent
    agent: str  # the start of each agent's local address
    supervisor: list[str]  # names under which to try it
    port: int
    beat: float  # seconds between heartbeats
    unheard: str  # the folder in which an agent that cannot get through says so
    rank_variables: list[str]  # in which the launcher numbers its processes
    head: str
    guards: list[str]  # the hosts that monitor the head
    echo_port: int
    head_silence: float  # seconds after which the head counts as lost
    rescue: list[str]  # the command that ends a job whose supervisor is gone


class AgentsFile(_AgentsFile, total=False):
    """agents.json, written once for a job."""

    stall_seconds: float  # that the supervisor's main thread may go without confirming the lease


class WarmPlan(TypedDict):
    key: str  # changes with anything that needs a new parent; a longer `preload` does not
    address: str
    shared: bool  # virtual nodes share one parent
    preload: list[str]
    may_use_mpi: bool


class PackPlan(TypedDict):
    parts: list[dict[str, Any]]  # the archives, as the job describes them
    python: str | None  # the interpreter's path within the environment
    folder: str
    shared: bool  # virtual nodes share one copy
    without: list[str]  # hosts that have no copy


class CachePlan(TypedDict):
    """A command, and what nodes keep ready for it."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    warm: WarmPlan | None
    pack: PackPlan | None


class WrapperPlan(TypedDict):
    """What the supervisor could make out of a command that may hide its trainer's exit status."""

    sees_all: bool  # bash reports on every program that it starts itself
    kills: bool  # the command may end processes of its own
    pipes_to_tee: bool  # each of its pipelines only logs a program's output
    tolerates: bool  # it may go on after a failure on purpose, as with `||`


class _LaunchFile(CachePlan):
    hosts: list[str]
    per_node: int
    launch: str
    starts_own_ranks: bool
    rank_variables: list[str]
    mark: str
    next_lease: str  # exists once this attempt has been superseded
    exits: str  # the folder for exits that no agent can pass on


class LaunchFile(_LaunchFile, total=False):
    """launch.json, written for each attempt."""

    wrapper: WrapperPlan
