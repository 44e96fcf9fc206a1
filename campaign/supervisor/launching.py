"""Starting and ending the launcher's processes."""

import functools
import logging
import os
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
from campaign.spec.site import Site
from campaign_providers.launchers import Launch, Launcher, Placement

log = logging.getLogger(__name__)


class LauncherMissing(CampaignError):
    """The program that starts processes on the nodes cannot be run."""


def node_command(role: str, *arguments: str) -> tuple[str, ...]:
    return (sys.executable, "-I", "-S", start.__file__, role, *arguments)


@dataclass(frozen=True)
class Machine:
    """The allocation, and how to start processes on it."""

    spellings: Mapping[str, str]  # short name to the scheduler's, in allocation order
    launcher: Launcher
    virtual: bool  # the hosts are all this one

    @classmethod
    def of(cls, hosts: Sequence[str], site: Site) -> "Machine":
        spellings: dict[str, str] = {}
        for host in hosts:
            spellings.setdefault(names.short_host(host), host)
        return cls(spellings, site.launcher_plugin, virtual=site.launcher_plugin.virtual_nodes)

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
