"""Diagnoses a log of any size as it streams by."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from campaign.base.diagnosis import Diagnosis
from campaign.logs.collector import Collector
from campaign.logs.findings import Finding
from campaign.logs.lines import Blocks
from campaign.logs.origin import Origin, Placement
from campaign.logs.table import Kind, table_for
from campaign.logs.verdict import decide
from campaign.spec.stage import Signature

_MOST_ATTRIBUTED = 20_000
_DYING_SECONDS = 10  # from a rank's last error to its exit, while others may still log steps


class LogReader:
    """Rank `r` runs on `hosts[r // ranks_per_node]`; `addresses` maps IP addresses to hosts.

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
        self._log = Collector(self._table, Placement(hosts, ranks_per_node, addresses))
        self._attributed: list[Finding] = []

    def feed(self, chunk: bytes, now: float = 0) -> None:
        self._log.findings.now = now
        for block in self._blocks.feed(chunk):
            self._log.read(block)

    def outlive(self, before: float) -> None:
        """Training is known to have gone on after that time, whether or not the log shows steps."""
        self._log.findings.outlive(before)

    def attribute(self, rank: int, stderr_tail: str, signalled: bool = False) -> bool:
        """Say that text which was already fed is the last output of a rank that failed by itself.

        Its stderr shows no steps, so it may be of any age. False if training has outlived all that it tells.
        """
        placement = self._log.placement
        origin = Origin(placement.host_of(Origin(rank=rank)), rank)
        tail = Collector(self._table, Placement([origin.host] if origin.host else [], 1, {}))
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
        if len(self._attributed) < _MOST_ATTRIBUTED:
            self._attributed += [replace(each, origin=origin) for each in current]
        return bool(current) or not told

    def diagnose(self, exit_code: int | None) -> Diagnosis:
        """Why the log ends as it does. None is an unknown exit code, and 124 an idle watchdog's."""
        log = self._log
        if unfinished := self._blocks.unfinished:  # on a copy, since the rest of the line may still come
            log = copy.deepcopy(log, {id(self._table): self._table})
            log.read(unfinished)
        return decide(log, self._with_attributed(log), exit_code)

    def _with_attributed(self, log: Collector) -> list[Finding]:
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
        kept = [each for each in findings if each.rule not in claimed or log.placement.host_of(each.origin)]
        return sorted(added + kept, key=lambda each: each.position)
