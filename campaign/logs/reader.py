"""Diagnoses a log of any size as it streams by."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from campaign.base.diagnosis import Diagnosis
from campaign.logs.aborts import closing_complaint
from campaign.logs.causes import find_cause
from campaign.logs.collector import FindingCollector
from campaign.logs.findings import OUTLIVED_AFTER, Finding
from campaign.logs.kinds import Kind
from campaign.logs.lines import Blocks, readable
from campaign.logs.origin import HostMap, Origin
from campaign.logs.table import table_for
from campaign.spec.stage import Signature

_MAX_ATTRIBUTED = 20_000
_DYING_SECONDS = 10  # from a rank's last error to its exit, while others may still log steps


class LogReader:
    """Takes a log in chunks, and says at any time why it ends as it does and which hosts are at fault.

    Rank `r` runs on `hosts[r // ranks_per_node]`; `addresses` maps IP addresses to hosts.
    Blame is spelt as in `hosts` and never leaves them. Without hosts it is the short name that the log gives.
    """

    def __init__(
        self,
        hosts: Sequence[str] = (),
        ranks_per_node: int = 1,
        signatures: Sequence[Signature] = (),
        addresses: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        self._table = table_for(tuple(signatures))
        self._blocks = Blocks()
        self._log = FindingCollector(self._table, HostMap(hosts, ranks_per_node, addresses))
        self._attributed: list[Finding] = []

    def feed(self, chunk: bytes, now: float = 0) -> None:
        """Read the next bytes of the log, which came at the time `now`."""
        self._log.findings.now = now
        for block in self._blocks.feed(chunk):
            self._log.read(block)

    def outlive(self, before: float) -> None:
        """Forget the errors from before that time: training is known to have gone on, even with no steps."""
        self._log.findings.outlive(before)

    def attribute(
        self, rank: int, stderr_tail: str, signalled: bool = False, host: str | None = None
    ) -> bool:
        """Say that text which was already fed is the last output of a rank that failed by itself.

        Its stderr shows no steps, so it may be of any age. False if training has outlived all that it tells.
        Give the host if it is known: a launched process that starts the ranks itself has no rank of theirs.
        """
        host_map = self._log.host_map
        usual_host = host_map.host_of(Origin(rank=rank))
        origin = Origin(usual_host, rank) if host in (None, usual_host) else Origin(host)
        tail = FindingCollector(self._table, HostMap([origin.host] if origin.host else [], 1, {}))
        for block in Blocks().feed(stderr_tail.encode("utf-8", "replace") + b"\n"):
            tail.read(block)
        told = [each for each in tail.findings.in_order() if not each.age]
        log = self._log.findings
        last = max((each.position for each in told if each.fatal), default=0)
        current = [
            each
            for each in told
            if log.holds(each.rule)
            or each.rule not in log.outlived
            or (
                not signalled and each.position == last and log.now - log.outlived[each.rule] < _DYING_SECONDS
            )
        ]
        # The tail may have lost a sample's title, which the whole log has. Only its very end is beyond doubt.
        for each in current:
            if signalled or each is not told[-1]:
                each.in_sample |= log.last_in_sample(each.rule)
        if len(self._attributed) < _MAX_ATTRIBUTED:
            self._attributed += [replace(each, origin=origin) for each in current]
        if told or not signalled:
            return bool(current) or not told
        complaint = closing_complaint(stderr_tail.splitlines())
        return not (complaint and self._log.preceding.is_outlived(readable(complaint), OUTLIVED_AFTER))

    def diagnose(self, exit_code: int | None) -> Diagnosis:
        """Why the log ends as it does. None is an unknown exit code, and 124 an idle watchdog's."""
        log = self._log
        if unfinished := self._blocks.unfinished:  # on a copy, since the rest of the line may still come
            log = copy.deepcopy(log, {id(self._table): self._table})
            log.read(unfinished)
        return find_cause(log, self._with_attributed(log), exit_code)

    def timed_out(self) -> bool:
        """Whether the log ends with a process that gave up waiting for others."""
        findings = self._log.findings.in_order()
        return any(each.kind in (Kind.TIMEOUT, Kind.AWAITED) for each in findings)

    def _with_attributed(self, log: FindingCollector) -> list[Finding]:
        """Replace anonymous findings by those of the ranks that are known to have printed them."""
        findings = log.findings.in_order()
        first_seen = {each.rule: each for each in reversed(findings)}
        claimed = set()
        added = []
        for finding in self._attributed:
            if seen := first_seen.get(finding.rule):  # the whole log has the context that a tail lacks
                kind = seen.kind if finding.rule.kind is Kind.CORRUPT else finding.kind
                added.append(replace(finding, kind=kind, position=seen.position))
                claimed.add(finding.rule)
            elif finding.fatal and finding.rule.kind is not Kind.CORRUPT:
                # Other ranks' steps came after it, but this rank's own output ends here.
                added.append(replace(finding, position=0))
        kept = [each for each in findings if each.rule not in claimed or log.host_map.host_of(each.origin)]
        return sorted(added + kept, key=lambda each: each.position)
