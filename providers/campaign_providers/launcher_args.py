"""Sorts a site's `launcher_args`, which are written for ranks, by what each option is for.

An option that is not listed here is taken to be one that every launch needs, such as how to reach the nodes.
The word after it is its value, unless the option is a switch or the word is named like a script.
"""

import enum
from collections.abc import Collection, Iterator, Sequence


class Purpose(enum.Enum):
    RANK_CPUS = enum.auto()  # gives each rank its share of a node's cores
    RANK_DEVICES = enum.auto()  # the same for GPUs; also a script that is put in front of each rank
    COMMAND = enum.auto()  # for the stage's command however it is laid out, but not for the agents
    EVERY_LAUNCH = enum.auto()


# Long options are spelt without their dashes, since most launchers take one dash or two.
_SRUN = {
    Purpose.RANK_CPUS: "-c -B -m cpus-per-task cpu-bind cpu_bind mem-bind mem_bind hint threads-per-core "
    "cores-per-socket sockets-per-node extra-node-info ntasks-per-core ntasks-per-socket distribution "
    "exact exclusive",
    Purpose.RANK_DEVICES: "gpus-per-task gpu-bind tres-per-task tres-bind ntasks-per-gpu cpus-per-gpu "
    "accel-bind task-prolog task-epilog",
    Purpose.COMMAND: "-G -J -K -W -e -l -o -t gpus gpus-per-node gpus-per-socket gres gres-flags gpu-freq "
    "cpu-freq mem mem-per-cpu mem-per-gpu mpi network job-name kill-on-bad-exit wait label output error time "
    "signal container container-image container-mounts container-name container-workdir",
}
_MPIEXEC = {
    Purpose.RANK_CPUS: "-d depth cpu-bind mem-bind bind-to binding membind map-by rank-by cpu-set cpu-list "
    "cpus-per-proc cpus-per-rank rankfile bind-to-core bind-to-socket use-hwthread-cpus",
    Purpose.RANK_DEVICES: "gpu-bind gpus-per-proc",
    Purpose.COMMAND: "timeout output-filename outfile-pattern errfile-pattern",
}
_SWITCHES = (
    "-K -l -v -q exact exclusive label kill-on-bad-exit overlap verbose quiet overcommit oversubscribe "
    "nooversubscribe nolocal noprefix unbuffered contiguous spread-job use-min-nodes preserve-env multi-prog "
    "quit-on-interrupt bind-to-core bind-to-socket use-hwthread-cpus envall genvall envnone genvnone "
    "line-buffer transfer abort-on-failure single-node-vni allow-run-as-root tag-output timestamp-output "
    "merge-stderr-to-stdout report-bindings display-map display-allocation prepend-rank print-rank-map "
    "print-all-exitcodes"
)
_SRUN_SWITCHES = "-E -H -I -O -Q -X -Z -k -s -u"
_SWITCH_PREFIXES = ("no-", "disable-", "enable-")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py")
_TAKES_A_SCRIPT = {"prolog", "epilog", "launcher-exec", "bootstrap-exec", "launch-agent", "preload-files"}
_TWO_VALUES = {"mca", "gmca", "prtemca", "pmixmca", "env", "genv"}  # unless the first is NAME=VALUE


def without(arguments: Sequence[str], unwanted: Collection[Purpose], *, srun: bool) -> tuple[str, ...]:
    """The arguments, less the options for these purposes and their values."""
    table = _SRUN if srun else _MPIEXEC
    purposes = {name: purpose for purpose, names in table.items() for name in names.split()}
    switches = _SWITCHES.split() + (_SRUN_SWITCHES.split() if srun else [])
    kept: list[str] = []
    for name, words in _options(arguments, purposes, switches):
        purpose = purposes.get(name, Purpose.EVERY_LAUNCH) if name else Purpose.RANK_DEVICES
        if purpose not in unwanted:
            kept += words
    return tuple(kept)


def _options(
    arguments: Sequence[str], known: Collection[str], switches: Collection[str]
) -> Iterator[tuple[str, list[str]]]:
    """Each option's name and its words. A wrapper script, with all that follows it, has the empty name."""
    rest = list(arguments)
    while rest and rest[0].startswith("-"):
        words = [rest.pop(0)]
        name, values = _name_and_values(words[0], known, switches)
        if values == 2 and rest and "=" not in rest[0]:
            words += rest[:2]
            del rest[:2]
        elif values and rest and _is_value(rest[0], name, known):
            words.append(rest.pop(0))
        yield name, words
    if rest:
        yield "", rest


def _is_value(word: str, option: str, known: Collection[str]) -> bool:
    is_script = word.endswith(_SCRIPT_SUFFIXES) and "=" not in word
    return not word.startswith("-") and (not is_script or option in known or option in _TAKES_A_SCRIPT)


def _name_and_values(word: str, known: Collection[str], switches: Collection[str]) -> tuple[str, int]:
    """An option's name, and how many of the next words may be its values."""
    option, has_value, _ = word.partition("=")
    name = option if len(option) <= 2 else option.lstrip("-")
    if name not in known and option[:2] in known and not option[2:].replace("-", "").isalpha():
        return option[:2], 0  # such as -c7
    if has_value or name in switches or name.startswith(_SWITCH_PREFIXES):
        return name, 0
    return name, 2 if name in _TWO_VALUES else 1
