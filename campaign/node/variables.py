"""The command line and the environment that a command gets on one node."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from campaign.node.launch_files import CachePlan, LaunchFile, PackPlan

ATTEMPT_ID_VARIABLE = "CAMPAIGN_ATTEMPT_MARK"  # in the environment of everything that an attempt starts
# The hook spells these out too, since it imports nothing of ours.
EXIT_PIPE_VARIABLE = "CAMPAIGN_EXIT_PIPE"  # see `hidden_failures`
SHIM_RANK_VARIABLE = "CAMPAIGN_SHIM_RANK"
MAIN_PID_VARIABLE = "CAMPAIGN_MAIN_PID"  # set by the hook, for the processes that a trainer starts
# Files that get a copy of each rank's stream; absolute, or relative to the run directory.
STREAM_VARIABLES = {"stdout": "CAMPAIGN_STDOUT", "stderr": "CAMPAIGN_STDERR"}

_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX")


def host_command(plan: CachePlan, host: str) -> tuple[list[str], dict[str, str]]:
    """What all ranks of the node share. It leads into the node's unpacked copy, where there is one."""
    argv, env = plan["argv"], {**os.environ, **plan["env"], "PWD": plan["cwd"]}
    pack, hook = plan.get("pack"), os.path.join(os.path.dirname(__file__), "hook")
    if pack and (copies := _copies(pack, host)):
        argv = _use_copy(pack, copies, argv, env)
        if "shim" in copies:
            hook = os.path.join(copies["shim"], "campaign", "node", "hook")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [hook, env.get("PYTHONPATH")]))
    return argv, env


def copy_folder(pack: PackPlan, host: str) -> str:
    """Where the host's own copy is unpacked. Virtual nodes share one."""
    return pack["folder"] if pack["shared"] else f"{pack['folder']}-{host}"


def _copies(pack: PackPlan, host: str) -> dict[str, str]:
    """The folder of each kind of part, if the host has them all."""
    copies = {part["kind"]: os.path.join(copy_folder(pack, host), part["name"]) for part in pack["parts"]}
    return copies if host not in pack["without"] and all(map(os.path.isdir, copies.values())) else {}


def _use_copy(pack: PackPlan, copies: dict[str, str], argv: list[str], env: dict[str, str]) -> list[str]:
    origins = {part["kind"]: part["origin"] for part in pack["parts"]}
    if "code" in copies:  # for the hook, which redirects imports
        env["CAMPAIGN_CODE"], env["CAMPAIGN_CODE_COPY"] = origins["code"], copies["code"]
    if "environment" not in copies:
        return argv
    origin, copy = origins["environment"], copies["environment"]
    for name in env.keys() & _SEARCH_PATHS:
        env[name] = os.pathsep.join(
            copy + entry[len(origin) :] if f"{entry}/".startswith(f"{origin}/") else entry
            for entry in env[name].split(os.pathsep)
        )
    if not pack["python"]:
        return argv
    from campaign.node.command import with_interpreter

    return with_interpreter(argv, os.path.join(copy, pack["python"]))


def rank_command(plan: LaunchFile, host: str, rank: int) -> tuple[list[str], dict[str, str]]:
    """One rank's command line and environment, with torchrun's variables."""
    hosts, per_node = plan["hosts"], plan["per_node"]
    argv, env = host_command(plan, host)
    env["CAMPAIGN_HOST"], env[ATTEMPT_ID_VARIABLE] = host, plan["mark"]
    env[SHIM_RANK_VARIABLE] = str(rank)
    env.pop(MAIN_PID_VARIABLE, None)
    env["NODE_RANK"] = env["GROUP_RANK"] = str(rank // per_node)
    if plan["launch"] == "nodes":
        env["PET_NODE_RANK"] = env["NODE_RANK"]
    place = {
        "RANK": rank,
        "WORLD_SIZE": len(hosts) * per_node,
        "LOCAL_RANK": rank % per_node,
        "LOCAL_WORLD_SIZE": per_node,
    }
    for name, value in place.items():
        if plan["starts_own_ranks"]:  # each of them would inherit RANK=0
            env.pop(name, None)
        else:
            env[name] = str(value)
    return argv, env
