"""Starting and ending the launcher's processes."""

import functools
import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from campaign.base import clock
from campaign.base.errors import CampaignError
from campaign.node import names, start, storage, threads
from campaign.node.launch_files import PackPlan
from campaign.spec.site import Site
from campaign_providers.launchers import Launch, Launcher, Placement

log = logging.getLogger(__name__)


class LauncherMissing(CampaignError):
    """The program that starts processes on the nodes cannot be run."""


def node_command(role: str, *arguments: str) -> tuple[str, ...]:
    return (sys.executable, "-I", "-S", start.__file__, role, *arguments)


def from_nodes_copy(shared: tuple[str, ...], pack: PackPlan | None) -> tuple[str, ...]:
    """Wrap a `node_command` in a shell that picks the node's copy of our code, and of our Python if packed.

    A node without a copy runs the command as it is.
    """
    parts = {part["kind"]: part for part in pack["parts"]} if pack else {}
    if not pack or "shim" not in parts:
        return shared

    def in_copy(kind: str, path: str) -> str:
        if kind not in parts or not Path(path).is_relative_to(parts[kind]["origin"]):
            return shlex.quote(path)
        inside = Path(parts[kind]["name"], Path(path).relative_to(parts[kind]["origin"]))
        return f'"$campaign_copy"/{shlex.quote(str(inside))}'

    python, script = in_copy("environment", sys.executable), in_copy("shim", start.__file__)
    copies = {sys.executable: python, start.__file__: script}
    local = " ".join(copies.get(word) or shlex.quote(word) for word in shared)
    return (
        "/bin/sh",
        "-c",
        f"for campaign_copy in {shlex.quote(pack['folder'])}*; do "  # its name ends with the host's
        f"[ -x {python} ] && [ -f {script} ] && exec {local}; "
        f"done; exec {shlex.join(shared)}",
    )


@dataclass(frozen=True)
class Machine:
    """The allocation, and how to start processes on it."""

    spellings: Mapping[str, str]  # short name to the scheduler's, in allocation order
    launcher: Launcher
    virtual: bool  # the hosts are all this one
    launcher_args: tuple[str, ...] = ()  # the site's
    spares: tuple[str, ...] = ()  # the hosts beyond those that the stage needs, which begin idle

    @classmethod
    def of(cls, hosts: Sequence[str], site: Site, nodes: int | None = None) -> "Machine":
        spellings: dict[str, str] = {}
        for host in hosts:
            spellings.setdefault(names.short_host(host), host)
        launcher, spares = site.launcher_plugin, tuple(spellings)[nodes:] if nodes else ()
        return cls(spellings, launcher, launcher.virtual_nodes, site.launcher_args, spares)

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(self.spellings)

    @property
    def env(self) -> dict[str, str]:
        return {**os.environ, names.VIRTUAL: "1" if self.virtual else ""}

    def place(self, hosts: Sequence[str], per_node: int, hostfile: Path) -> Placement:
        """Write the host file for a launch on these hosts."""
        spelt = tuple(self.spellings[host] for host in hosts)
        hostfile.write_text("".join(f"{host}\n" for host in spelt))
        return Placement(spelt, per_node, hostfile)


class LauncherProcesses:
    """The processes of one launch.

    Each is in a process group of its own, but in the job's session, where PBS looks for what to end.
    """

    def __init__(self, launches: Sequence[Launch], output: int, news: threading.Event) -> None:
        self.children: list[subprocess.Popen[bytes]] = []
        for launch in launches:
            try:
                child = subprocess.Popen(
                    launch.argv,
                    env=launch.env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
            except OSError as error:
                self.end()
                if storage.may_pass(error):
                    raise
                raise LauncherMissing(
                    f"Cannot run the launcher {launch.argv[0]}: {error.strerror}."
                ) from None
            self.children.append(child)
            threads.start_thread("exit waiter", functools.partial(_announce_exit, child, news), restart=True)

    @property
    def statuses(self) -> list[int | None]:
        return [child.returncode for child in self.children]

    @property
    def ended(self) -> bool:
        return None not in self.statuses

    def wait(self, seconds: float) -> None:
        deadline = clock.monotonic() + seconds
        while not self.ended and clock.monotonic() < deadline:
            clock.sleep(0.005)

    def end(self, patience: float = 0) -> None:
        """With patience, a launcher first gets the chance to end its own ranks."""
        if patience:
            self._signal(signal.SIGTERM)
            self.wait(patience)
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        for child in self.children:
            if child.returncode is None:
                try:
                    os.killpg(child.pid, number)
                except (ProcessLookupError, PermissionError) as error:
                    log.debug("The launcher %d was not signalled: %s", child.pid, error)


def _announce_exit(child: subprocess.Popen[bytes], news: threading.Event) -> None:
    child.wait()
    news.set()
