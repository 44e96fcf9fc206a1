"""Command lines that start ranks on chosen hosts, in blocks and in host order."""

import functools
import logging
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from campaign_providers import launcher_args
from campaign_providers.launcher_args import Purpose
from campaign_providers.registry import Registry

__all__ = ["Launch", "Launcher", "LauncherName", "Placement", "launcher"]

log = logging.getLogger(__name__)

LauncherName = str  # a name in LAUNCHERS


@dataclass(frozen=True)
class Placement:
    """Where ranks go: `per_node` of them on each host, numbered in blocks in the order of `hosts`."""

    hosts: tuple[str, ...]  # the scheduler's spelling, in allocation order
    per_node: int
    hostfile: Path  # the same hosts, one a line
    cpu_bind: str | None = None  # in the launcher's own syntax
    extra_args: tuple[str, ...] = ()
    helper: bool = False  # a small agent that runs beside other launches and holds nothing against them
    all_cores: bool = False  # each process may run on any of its node's cores, whatever else is asked for
    all_devices: bool = False  # each process sees all of its node's GPUs

    @property
    def ranks(self) -> int:
        return len(self.hosts) * self.per_node

    @property
    def unbound(self) -> bool:
        return self.helper or self.all_cores


@dataclass(frozen=True)
class Launch:
    """One process to start on the job's first node."""

    argv: tuple[str, ...]
    env: dict[str, str]  # the complete environment


@dataclass(frozen=True)
class Launcher:
    """How ranks are started. An entry point in `campaign.launchers` names one of these."""

    rank_variables: tuple[str, ...]  # the first that is set holds the global rank
    build: Callable[[Placement, tuple[str, ...], dict[str, str]], list[Launch]]  # from argv and environment
    virtual_nodes: bool = False  # every rank runs on this machine, whatever its host is called
    may_use_mpi: bool = True  # its ranks may be MPI's, so they are forked only with `mpi: false`
    scheduler: str | None = None  # the only one that it works under
    filters_args: bool = False  # `build` leaves out the `extra_args` that go against `all_cores`
    survives_node_loss: bool = False  # a `helper` launch goes on when one of its nodes dies

    def launches(self, placement: Placement, argv: Sequence[str], env: Mapping[str, str]) -> list[Launch]:
        """The processes to start, with stdin on /dev/null: one, or one for each rank of `local`."""
        if placement.ranks < 1:
            raise ValueError("a launch needs at least one host and one rank on it")
        fresh = {name: value for name, value in env.items() if name not in self.rank_variables}
        return self.build(placement, tuple(argv), {"PYTHONUNBUFFERED": "1"} | fresh)


LAUNCHERS = Registry(
    "launcher",
    "campaign.launchers",
    Launcher,
    {name: f"{__name__}:{name.upper()}" for name in ("local", "srun", "mpiexec", "pals", "mpich", "openmpi")},
)


def launcher(name: LauncherName) -> Launcher:
    return LAUNCHERS.load(name)


_LOCAL_RANK = "CAMPAIGN_LAUNCH_RANK"
_LONGEST_NODE_LIST = 1000  # Linux limits one argument to 128 KiB
# srun reads these as options. An enclosing step or the user's profile may have left them.
_STEP_SHAPE = re.compile(
    r"SLURM_(CPU_BIND.*|MEM_BIND.*|DISTRIBUTION|HOSTFILE|LABELIO|EXACT|EXCLUSIVE|STD(IN|OUT|ERR)MODE"
    r"|NTASKS|NPROCS|NTASKS_PER_NODE|NO_KILL)"
)
_TASK_CPUS = re.compile(r"(SLURM|SRUN)_((CPUS|TRES)_PER_TASK|CPUS_PER_GPU|HINT|THREADS_PER_CORE)")
_TASK_DEVICES = re.compile(r"(SLURM|SRUN)_((GPUS|TRES)_PER_TASK|NTASKS_PER_GPU|(GPU|TRES)_BIND)")
_STEP_RESOURCES = re.compile(r"(SLURM|SRUN)_(GPUS|MEM_PER_.*)")
# By which Hydra, in MPICH and in Intel MPI, binds without being asked on its command line.
_HYDRA_BINDING = re.compile(r"HYDRA_BINDING|I_MPI_PIN_(DOMAIN|PROCESSOR_LIST)")


def _local(placement: Placement, argv: tuple[str, ...], env: dict[str, str]) -> list[Launch]:
    return [Launch(argv, env | {_LOCAL_RANK: str(rank)}) for rank in range(placement.ranks)]


def _srun(placement: Placement, argv: tuple[str, ...], env: dict[str, str]) -> list[Launch]:
    hosts = placement.hosts
    nodelist = ",".join(hosts) if len(hosts) <= _LONGEST_NODE_LIST else placement.hostfile.absolute()
    command = [
        "srun",
        "--overlap",  # a killed step on a frozen node keeps its CPUs until the job ends
        f"--nodes={len(hosts)}",
        f"--ntasks={placement.ranks}",
        f"--ntasks-per-node={placement.per_node}",
        f"--nodelist={nodelist}",
        "--distribution=block",
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--export=ALL",
        "--input=none",
        "--unbuffered",
    ]
    env = _without(env, _STEP_SHAPE)
    if binding := _binding(placement):
        command.append(f"--cpu-bind={binding}")
    if placement.helper or placement.all_devices:
        command += _all_gpus(env)
        env = _without(env, _TASK_DEVICES)
    if placement.unbound:  # a step that names no count of CPUs gets all of the job's
        env = _without(env, _TASK_CPUS)
    if placement.helper:
        command += ["--job-name=campaign-agent", "--mem=0", "--mpi=none", "--no-kill"]
        env = _without(env, _STEP_RESOURCES)
        if len(hosts) > 1:  # Slingshot gives such steps one of a few network ids
            env["SLURM_NETWORK"] = "no_vni"
    return [_launch(command, placement, argv, env, srun=True)]


def _all_gpus(env: dict[str, str]) -> list[str]:
    """A step that names no GPUs inherits the job's request, and one for each task leaves it too few."""
    by_task = "SLURM_GPUS_PER_TASK" in env or "gres/gpu" in env.get("SLURM_TRES_PER_TASK", "")
    count = env.get("SLURM_GPUS_ON_NODE")
    return [f"--gpus-per-node={count}"] if by_task and count else []


def _pals(placement: Placement, argv: tuple[str, ...], env: dict[str, str]) -> list[Launch]:
    command = [_program("pals", env), *_layout(placement, "--ppn"), "--envall"]
    if binding := _binding(placement):
        command += ["--cpu-bind", binding]
    if placement.helper and "--no-vni" not in placement.extra_args:
        command.append("--no-vni")
    # A Python that PALS has copied to the nodes no longer finds its virtual environment.
    defaults = {"PALS_TRANSFER": "0", "PALS_ABORT_ON_FAILURE": "0"}
    return [_launch(command, placement, argv, defaults | env)]


def _mpich(placement: Placement, argv: tuple[str, ...], env: dict[str, str]) -> list[Launch]:
    command = [_program("mpich", env), *_layout(placement, "-ppn"), "-genvall", "-disable-auto-cleanup"]
    if placement.unbound:
        env = _without(env, _HYDRA_BINDING)
    elif placement.cpu_bind:
        command += ["-bind-to", placement.cpu_bind]
    argv = ("/bin/sh", "-c", f"exec {shlex.join(argv)} </dev/null")  # its ranks' stdin never ends
    return [_launch(command, placement, argv, _for_inner_srun(env))]


def _openmpi(placement: Placement, argv: tuple[str, ...], env: dict[str, str]) -> list[Launch]:
    binding = _binding(placement) or "none"
    command = [_program("openmpi", env), "-n", str(placement.ranks), "--hostfile", str(placement.hostfile)]
    command += ["--map-by", f"ppr:{placement.per_node}:node", "--oversubscribe", "--bind-to", binding]
    command += ["--stdin", "none"]
    for name in env:  # other nodes get only what is named; Slurm sets its own there
        if name.isidentifier() and not name.startswith(("SLURM", "OMPI_MCA_", "PMIX_")):
            command += ["-x", name]
    # It can be told to spare the other ranks when one fails, but then exits 0.
    return [_launch(command, placement, argv, _for_inner_srun(env))]


def _mpiexec(placement: Placement, argv: tuple[str, ...], env: dict[str, str]) -> list[Launch]:
    program, flavour = _find_mpiexec(env.get("PATH"))
    if flavour:
        return launcher(flavour).build(placement, argv, env)
    command = [program, *_layout(placement, "-ppn")]
    if placement.cpu_bind and not placement.unbound:
        command += ["--cpu-bind", placement.cpu_bind]
    return [_launch(command, placement, argv, _for_inner_srun(env))]


def _layout(placement: Placement, per_node: str) -> list[str]:
    counts = ["-n", str(placement.ranks), per_node, str(placement.per_node)]
    return [*counts, "--hostfile", str(placement.hostfile)]


def _binding(placement: Placement) -> str | None:
    """Left to themselves, srun and PALS may put a lone process on one core."""
    return "none" if placement.unbound else placement.cpu_bind


def _launch(
    command: list[str], placement: Placement, argv: tuple[str, ...], env: dict[str, str], srun: bool = False
) -> Launch:
    is_unwanted = {
        Purpose.RANK_CPUS: placement.unbound,
        Purpose.RANK_DEVICES: placement.helper or placement.all_devices,
        Purpose.COMMAND: placement.helper,
    }
    unwanted = [purpose for purpose in is_unwanted if is_unwanted[purpose]]
    extra = launcher_args.without(placement.extra_args, unwanted, srun=srun)
    if ":" in argv:  # to every launcher, a lone colon starts a second program
        argv = ("/bin/sh", "-c", f"exec {shlex.join(argv)}")
    return Launch((*command, *extra, *argv), env)


def _without(env: dict[str, str], names: re.Pattern[str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not names.fullmatch(name)}


def _for_inner_srun(env: dict[str, str]) -> dict[str, str]:
    """Under Slurm, mpiexec starts its own daemons with srun, and ranks get no more cores than those."""
    if "SLURM_JOB_ID" not in env:
        return env
    step = {"SLURM_OVERLAP": "1", "SLURM_EXPORT_ENV": "ALL", "SLURM_CPU_BIND": "none"}
    return _without(_without(env, _STEP_SHAPE), _TASK_CPUS) | step


def _program(flavour: LauncherName, env: dict[str, str]) -> str:
    """Debian installs several MPIs side by side, and `mpiexec` is only one of them."""
    named, path = f"mpiexec.{flavour}", env.get("PATH")
    program, found = _find_mpiexec(path)
    return named if shutil.which(named, path=path) and found != flavour else program


_SIGNATURES: dict[LauncherName, str] = {
    "openmpi": r"open[ -]?mpi|openrte|\b[op]rterun\b",
    "mpich": r"\bhydra\b|intel\(r\) mpi",
    "pals": r"\b(cray-)?pals\b|^mpiexec version \S+ revision",
}


@functools.cache
def _find_mpiexec(path: str | None) -> tuple[str, LauncherName | None]:
    """PBS has an `mpiexec` of its own, which only calls the next one on the path and hides its flavour."""
    folders = (os.environ.get("PATH", "") if path is None else path).split(os.pathsep)
    programs = filter(None, (shutil.which("mpiexec", path=folder) for folder in folders))
    for place, program in enumerate(programs):
        if "pbs_version" not in (version := _version(program)):
            return program if place else "mpiexec", _flavour(version, os.path.realpath(program))
    return "mpiexec", None


def _version(program: str) -> str:
    try:
        reply = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        log.debug("Cannot ask %s for its version: %s", program, error)
        return ""
    return (reply.stdout + reply.stderr).decode(errors="replace")


def _flavour(*clues: str) -> LauncherName | None:
    for clue in clues:
        for flavour, signature in _SIGNATURES.items():
            if re.search(signature, clue, re.IGNORECASE):
                return flavour
    return None


_built_in = functools.partial(Launcher, filters_args=True)

LOCAL = _built_in((_LOCAL_RANK,), _local, virtual_nodes=True, may_use_mpi=False, survives_node_loss=True)
SRUN = _built_in(("SLURM_PROCID",), _srun, may_use_mpi=False, scheduler="slurm", survives_node_loss=True)
MPIEXEC = _built_in(("PALS_RANKID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK"), _mpiexec)
PALS = _built_in(("PALS_RANKID", "PMIX_RANK", "PMI_RANK"), _pals)
MPICH = _built_in(("PMI_RANK", "PMI_ID"), _mpich)
OPENMPI = _built_in(("OMPI_COMM_WORLD_RANK", "PMIX_RANK"), _openmpi)
