"""`campaign launch`: parses ezpz's flags, and supervises a command in the present allocation."""

import argparse
from pathlib import Path

from campaign.base.errors import BadInput


def launch() -> None:
    """Run a command with hang detection and recovery, inside an allocation that you already have."""
    raise BadInput("`launch` has to be the first word: campaign launch [flags] -- COMMAND")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _size(text: str) -> int | None:
    """As in ezpz, -1 and auto leave it to be worked out."""
    return None if text in ("-1", "auto") else _count(text)


def _module(text: str) -> str:
    if text.endswith(".py") or not all(part.isidentifier() for part in text.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a module")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="campaign launch",
        usage="campaign launch [flags] -- COMMAND",
        description=launch.__doc__,
        epilog="Other flags before -- go to the launcher. Exits as the command did; 124 after a hang.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-n", "-np", "--np", "--nproc", dest="ranks", type=_size, help="ranks in all")
    add(
        "-ppn",
        "--ppn",
        "--nproc_per_node",
        "--nproc-per-node",
        dest="per_node",
        type=_size,
        help="ranks on each node",
    )
    add("-nh", "--nhosts", "--nnodes", dest="nodes", type=_size, help="nodes that train")
    add("--hostfile", type=Path, help="the hosts to use, spares included; by default the allocation's")
    add("--cpu-bind", help="in the launcher's syntax")
    add(
        "--timeout",
        help="seconds without progress, or without output if there is no sign of that; 0 for no limit",
    )
    add("--retries", type=_count, help="relaunch up to this many times, on the same hosts")
    add("--auto-retry", action="store_true", help="diagnose each failure, and relaunch or swap in a spare")
    add("--spare-nodes", dest="spares", type=_size, help="by default, all hosts beyond those that train")
    add("--max-failover-retries", dest="most_retries", type=_count, help="a cap on --auto-retry")
    add(
        "--restart",
        choices=("cold", "warm"),
        help="warm forks the ranks from a parent that has imported torch",
    )
    add("--preload", type=_module, action="append", default=[], help="a module for that parent to import too")
    add(
        "--no-mpi",
        dest="mpi",
        action="store_false",
        default=None,
        help="the ranks use no MPI, and may be forked",
    )
    add("--pack", action="store_true", help="unpack the Python environment on each node's own disk")
    add(
        "--adapter", choices=("auto", "off"), default="auto", help="whether to follow the trainer from inside"
    )
    add("--site", help="a built-in site or a site file; by default the scheduler that is found")
    add("--dir", dest="directory", type=Path, help="for logs and state; by default logs/campaign-JOB-TIME")
    return parser


def main(arguments: list[str]) -> int:
    from campaign.base.durations import parse_duration
    from campaign.job.launch import LaunchOptions, launch_command

    parser, cut = _parser(), _command_start(arguments)
    given, unknown = parser.parse_known_args(arguments[:cut])
    command = arguments[cut:]
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("give the command after --")
    if given.auto_retry and given.retries:
        parser.error("--retries does not go with --auto-retry, which --max-failover-retries caps")
    hosts = None
    if given.hostfile:
        from campaign.spec.hostfile import read_hosts

        hosts = read_hosts(given.hostfile)
    options = LaunchOptions(
        ranks=given.ranks,
        per_node=given.per_node,
        nodes=given.nodes,
        spares=given.spares,
        hosts=hosts,
        cpu_bind=given.cpu_bind,
        launcher_args=tuple(unknown),
        timeout=None if given.timeout is None else parse_duration(given.timeout),
        auto_retry=given.auto_retry,
        retries=given.most_retries if given.auto_retry else given.retries or 0,
        restart=given.restart or ("warm" if given.preload else "cold"),
        preload=tuple(given.preload),
        mpi=given.mpi,
        pack=given.pack,
        adapter=given.adapter,
        site=given.site,
        directory=given.directory,
    )
    return launch_command(command, options)


def _command_start(arguments: list[str]) -> int:
    """At `--`, or else at the first word that is neither a flag nor a flag's value."""
    place = 0
    while place < len(arguments) and arguments[place].startswith("-") and arguments[place] != "--":
        flag = arguments[place]
        known = _parser()._option_string_actions.get(flag)
        if known is None and "--" in arguments:
            return arguments.index("--")
        place += 2 if known and known.nargs != 0 else 1
    return min(place, len(arguments))
