"""Tells the host that caused a failure from the hosts that only suffered from it.

Each answer is empty when the log leaves room for doubt.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from campaign.base.diagnosis import IDLE_WATCHDOG, is_most
from campaign.logs.findings import Finding
from campaign.logs.kinds import ABORT_MESSAGES, PEER_ERRORS, Kind
from campaign.logs.origin import HostMap, Origin

SIGABRT, SIGKILL, SIGSEGV, SIGTERM = -6, -9, -11, -15
# Exit codes, as Python and as a shell report them.
ABORTED = (SIGABRT, 128 - SIGABRT)
KILLED = (SIGKILL, SIGTERM, 128 - SIGKILL, 128 - SIGTERM, IDLE_WATCHDOG)
_USUAL_DEVICES = 8  # on a host, where the launched process starts a worker for each
_SENT_BY_LAUNCHER = (SIGTERM, -1, -2, -13)  # and SIGHUP, SIGINT, SIGPIPE


class FailureEvidence:
    """The findings at the end of a log, in order, and the questions about hosts that they answer."""

    def __init__(self, findings: Sequence[Finding], host_map: HostMap, incomplete: bool) -> None:
        self.findings = findings
        self.host_map = host_map
        self._incomplete = incomplete

    def of(self, *kinds: Kind, tentative: bool = False) -> list[Finding]:
        """The findings of these kinds; warnings and handled errors only if `tentative` is set."""
        return [each for each in self.findings if each.kind in kinds and (tentative or not each.tentative)]

    def reporter(self, finding: Finding) -> str | None:
        """The host that printed the line or, for an exit, that ran the process."""
        return self.host_map.host_of(finding.origin)

    def reporters(self, findings: Iterable[Finding]) -> set[str]:
        return {host for finding in findings if (host := self.reporter(finding))}

    def named(self, finding: Finding) -> set[str]:
        return {host for origin in finding.named if (host := self.host_map.host_of(origin))}

    def accused(self, finding: Finding) -> set[str]:
        """Whom a message about a fault names, or else who printed it."""
        return (
            self.named(finding) if finding.named or finding.kind is Kind.DEAD else self.reporters([finding])
        )

    def is_shared_fault(self, hosts: set[str]) -> bool:
        """Whether so many hosts show a fault that its cause must be shared: more than half of them."""
        if self.host_map.hosts:
            return is_most(len(hosts), len(self.host_map.hosts))
        # The log may not mention every host, so two are too few to tell.
        return len(hosts) >= 3 and is_most(len(hosts), len(self.reporters(self.findings) | hosts))

    def hides_hosts(self, findings: Iterable[Finding]) -> bool:
        """Whether a line stands for more processes than a host runs, so that its label is one of many."""
        return any(each.copies >= max(self.host_map.ranks_per_node, _USUAL_DEVICES) for each in findings)

    def before_teardown(self, kind: Kind) -> list[Finding]:
        ending = (Kind.TEARDOWN, Kind.WALLTIME, Kind.PREEMPTED)
        earlier = takewhile(lambda each: each.kind not in ending, self.findings)
        return [each for each in earlier if each.kind is kind and not each.tentative]

    def own_exits(self) -> list[Finding]:
        """The processes that ended before anyone began to end them."""
        return [each for each in self.before_teardown(Kind.EXIT) if each.status not in _SENT_BY_LAUNCHER]

    def probable_reporter(self, finding: Finding) -> set[str]:
        """Who printed an unlabelled error: the only host, or the only one that then failed by itself."""
        if finding.named or finding.kind is Kind.DEAD or finding.origin.host or self._incomplete:
            return set()
        if len(self.host_map.hosts) == 1:
            return set(self.host_map.hosts)
        victims = self.of(*PEER_ERRORS)
        unlabelled = min((each.position for each in victims if not self.reporter(each)), default=None)
        exits = [each for each in self.own_exits() if unlabelled is None or each.position < unlabelled]
        hosts = self.reporters(exits) - self.reporters(victims)
        return hosts if len(hosts) == 1 else set()

    def lone_signal_exit(self) -> Finding | None:
        """The exit of a rank that was killed or aborted on one host, with the others only reacting."""
        exits = [each for each in self.own_exits() if self.reporter(each)]
        deaths = [each for each in exits if each.status in (SIGKILL, SIGABRT)]
        victims = self.of(*PEER_ERRORS)
        reacting = self.reporters(victims)
        waiting = {self.host_map.rank_of(each.origin) for each in victims if self.reporter(each)}
        # A killed rank's neighbours on its host are victims too, if they are known to be other ranks.
        suspects = [
            each
            for each in deaths
            if self.reporter(each) not in reacting
            or (
                each.status == SIGKILL
                and waiting.isdisjoint({None, self.host_map.rank_of(each.origin)})
                and self.host_map.rank_of(each.origin) is not None
            )
        ]
        if self._incomplete or len(self.reporters(suspects)) != 1:
            return None
        death = suspects[0]
        before = [each for each in victims if each.position < death.position]
        if any(each.kind is not Kind.LOST for each in before):
            return None  # a watchdog's abort, or a launcher's clean-up after one
        if death.status != SIGKILL and any(not self.reporter(each) for each in before):
            return None  # it may have printed that error itself
        earlier = self.reporters(each for each in self.of(Kind.EXIT) if each.position < death.position)
        if earlier - reacting - {self.reporter(death)}:
            return None
        return death

    def abort_messages(self, hosts: set[str]) -> list[Finding]:
        """What a program on these hosts, or on an unknown one, said of an abort of its own.

        A process that had already lost a peer is left out, since it aborts because of that.
        """
        reacting = set()
        messages = []
        for each in self.of(*ABORT_MESSAGES, *PEER_ERRORS, Kind.LIBRARY):
            host = self.reporter(each)
            process = (host, self.host_map.rank_of(each.origin))
            if each.kind not in ABORT_MESSAGES:
                reacting.add(process)
            elif process not in reacting and (host is None or host in hosts or not hosts):
                messages.append(each)
        return sorted(messages, key=lambda each: each.kind is not Kind.ABORT)

    def common_endpoint(self) -> set[str]:
        """The one host that is an end of every failed route, when there are several routes."""
        routes = {
            frozenset((reporter, peer))
            for finding in self.of(Kind.ROUTE)
            if (reporter := self.reporter(finding))
            for peer in self.named(finding) - {reporter}
        }
        if len(routes) < 2 or self._incomplete:
            return set()
        return set(frozenset.intersection(*routes))

    def lost_peer(self) -> set[str]:
        """The one host that others lost and that reported nothing itself."""
        lost = [each for each in self.of(Kind.LOST) if each.named]
        peers = {self.host_map.host_of(origin) for each in lost for origin in each.named}
        exits = [each for each in self.own_exits() if (each.status or 0) > 0 or each.status == SIGSEGV]
        silent = peers - self.reporters([*self.of(*PEER_ERRORS), *exits])
        if self._incomplete or len(silent) != 1 or self.of(Kind.TIMEOUT, Kind.ROUTE):
            return set()  # after a timeout, the peer that hung up is the first that gave up waiting
        return {host for host in silent if host}

    def absent_host(self) -> set[str]:
        """The host of the only ranks that did not time out, when every other rank did."""
        host_map = self.host_map
        waiting = {host_map.rank_of(each.origin) for each in self.of(*PEER_ERRORS)}
        if self._incomplete or None in waiting or len(host_map.hosts) < 3 or not self.of(Kind.TIMEOUT):
            return set()
        absent = set(range(len(host_map.hosts) * host_map.ranks_per_node)) - waiting
        hosts = {host_map.host_of(Origin(rank=rank)) for rank in absent}
        if len(hosts) != 1 or (absent == {0} and host_map.ranks_per_node > 1):  # rank 0 has chores of its own
            return set()
        return {host for host in hosts if host} - self.reporters(self.own_exits())

    def by_message(self, findings: Iterable[Finding]) -> list[list[Finding]]:
        groups = defaultdict(list)
        for finding in findings:
            groups[finding.rule].append(finding)
        return list(groups.values())
