"""Turns the lines that match a signature into findings, by reading each in its context.

The context is what the same process printed before: a traceback, a launcher's summary, a load or a save.
"""

import re

from campaign.logs.aborts import closing_complaint
from campaign.logs.blame import SIGABRT
from campaign.logs.exits import REPORT_LINES
from campaign.logs.findings import Finding, Findings, quote
from campaign.logs.floods import FloodSampler
from campaign.logs.kinds import ACTIVITY, CONTEXT, Kind
from campaign.logs.labels import refine_origin, split_labels, subject_of
from campaign.logs.lines import readable
from campaign.logs.origin import NOWHERE, HostMap, Origin, expand, numbers
from campaign.logs.preceding import PrecedingText
from campaign.logs.quotes import is_quoted
from campaign.logs.recent_steps import RecentSteps
from campaign.logs.samples import is_below_title
from campaign.logs.streams import ANY_EXCEPTION, SECONDARY, ProcessStream
from campaign.logs.table import Rule, SignatureTable

# Indented in a traceback, but not source code.
_NESTED = re.compile(r"[\s|]*(?:[\w.]{1,120}(?:Error|Exception): |Traceback )")
_ANY_COMPLAINT = Rule(Kind.ABORT_HINT, "", ())
_ACTOR_ADDRESS = re.compile(r"\sip: ([\d.]+)$")
_FOLDED = re.compile(r"\[repeated (\d{1,7})x across cluster\]")  # Ray prints one line for many workers
_TRACEBACK_LINES = 500
_SOURCE_CODE = re.compile(r"\s+(?:raise|except|assert|if|return|print|logger|warnings)\b[ (.]|\s*\++ \w")
# A victim's messages blame no host that a sample could know, and come in floods.
_NEVER_DOUBTED = frozenset((*ACTIVITY, *SECONDARY))
_OWN_FAULTS = (Kind.DEVICE, Kind.UNUSABLE, Kind.FAULT, Kind.DETACHED)
_MAX_STREAMS = 20_000
_MAX_NAMED = 64


class FindingCollector:
    """Reads a log block by block, and keeps its findings and its last steps."""

    def __init__(self, table: SignatureTable, host_map: HostMap) -> None:
        self.host_map = host_map
        self.findings = Findings()
        self.preceding = PrecedingText()
        self.recent_steps = RecentSteps(self.preceding, host_map)
        self.transfer: Finding | None = None  # a load or a save that has not ended
        self.training = False  # there were steps, and no load since
        self._table = table
        self._sampler = FloodSampler()
        self._streams: dict[Origin, ProcessStream] = {}
        self._in_worker = False
        self._loaded = False
        self._lines_to_follow = 0

    def read(self, block: str) -> None:
        done, whole = 0, block
        if not self._lines_to_follow:
            block = self._sampler.sample(whole, self._table, self.host_map)
        self.preceding.begin(block, self.findings.now)
        for start, end in self._table.sieve.spans(block):
            self._sampler.allowance -= 1
            done = self._follow_tracebacks(block, done, start)
            self._read_steps(block, done, end + 1)
            self._read_line(readable(block[start:end]), start)
            done = end + 1
        self._read_steps(block, self._follow_tracebacks(block, done, len(block)), len(block))
        if block is not whole:
            self.findings.mark_incomplete()

    def _follow_tracebacks(self, block: str, start: int, stop: int) -> int:
        """Read every line for a while, since an exception may have any name. Returns how far it got."""
        while self._lines_to_follow and start < stop:
            end = block.index("\n", start) + 1
            self._lines_to_follow -= 1
            self._read_steps(block, start, end)
            line = readable(block[start : end - 1])
            label, body = split_labels(line, self.host_map)
            stream = self._streams.get(label)
            if stream and stream.traceback and ANY_EXCEPTION.regex.match(body):
                finding = Finding(Kind.EXCEPTION, ANY_EXCEPTION, quote(line), quote(body), label)
                finding.in_sample = self._in_sample(start, label, body)
                stream.add_error(finding, body, 0, self.findings)
            start = end
        return start

    def _read_steps(self, block: str, start: int, end: int) -> None:
        for _ in range(self.recent_steps.read(block[start:end], start)):
            self.findings.step()
            self.transfer, self.training, self._in_worker = None, True, False
            self._streams.clear()
            self._lines_to_follow = 0

    def _match(self, line: str, body: str, stream: ProcessStream) -> tuple[Rule, re.Match[str], int] | None:
        """The signature that a line's own words match, and where in the body. Quoted text does not count."""
        words = body
        while (found := self._table.match(line, words)) and found[0].kind is not Kind.HARMLESS:
            rule, match = found
            start = max(0, match.start() - (len(match.string) - len(words)))
            if rule.custom:
                return rule, match, start
            if _SOURCE_CODE.match(body):
                return None
            if rule.kind in ACTIVITY:
                return rule, match, start
            if stream.traceback and body.startswith("    ") and not _NESTED.match(body):
                return None  # a line of source code
            position = rule.message_start(words, start)
            if not is_quoted(words, position):
                return rule, match, start
            line = words = words[:position]  # an exception may quote a data row
        return None

    def _read_line(self, line: str, place: int) -> None:
        """Read a line that may match a signature. `place` is where it starts in the block."""
        label, body = split_labels(line, self.host_map)
        stream = self._streams.get(label) or ProcessStream()
        found = self._match(line, body, stream)
        if not found:
            return
        rule, match, start = found
        groups = {name: text for name, text in match.groupdict().items() if text}
        origin = refine_origin(label, body, start, self.host_map)
        if "reporter" in groups:
            origin = origin._replace(host=groups["reporter"])
        self.host_map.learn(origin)
        self.host_map.tasks_are_nodes |= "elastic" in body or rule.kind is Kind.SUMMARY
        if len(self._streams) >= _MAX_STREAMS:
            self._streams.clear()
        self._streams[label] = stream
        if "address" in groups:
            self.host_map.learn_address(groups["address"], origin)
        finding = Finding(
            rule.kind, rule, quote(line, start + len(line) - len(body)), quote(body, start), origin
        )
        # A library that names one of this job's hosts as its own is running there, and is not being quoted.
        names_itself = origin.host != label.host and self.host_map.among([origin.host or ""])
        if not (rule.custom or rule.kind in _NEVER_DOUBTED or names_itself):
            finding.in_sample = self._in_sample(place, label, body)

        if rule.kind in CONTEXT:
            self._note_context(finding, groups, stream, body)
        elif rule.kind not in REPORT_LINES:
            finding.named = _named(groups) or self._other_subject(finding, stream, place)
            if "[repeated " in body and (folded := _FOLDED.search(body)):
                finding.copies = int(folded[1])
            if finding.kind is Kind.CORRUPT and self._loading_checkpoint():
                finding.kind = Kind.CHECKPOINT
            stream.add_error(finding, body, start, self.findings)
        elif reported := stream.report.read(finding, groups, self.host_map):
            if reported.status == SIGABRT:
                self._add_last_complaint(reported.origin, place)
            self.findings.add(reported)

    def _note_context(self, line: Finding, groups: dict[str, str], stream: ProcessStream, body: str) -> None:
        """Remember a line that is no error, but changes the meaning of a later one."""
        match line.kind:
            case Kind.ADDRESS:
                self.host_map.learn_address(groups["host"], line.origin)
            case Kind.TRACEBACK:
                stream.traceback, self._lines_to_follow = line.origin, _TRACEBACK_LINES
                stream.relayed = _named(groups)
                line.kind, line.tentative = Kind.CRASH, True
                self.findings.add(line)
            case Kind.IGNORED:
                stream.ignored = True
            case Kind.BACKGROUND:
                stream.background = True
            case Kind.CHAINED:
                stream.chained = True
            case Kind.WORKER:
                self._in_worker = True
            case Kind.SETTLED:
                self._loaded = "load" in body.lower()
                self.transfer = None
            case Kind.LOADING | Kind.SAVING:
                self.transfer, self._loaded = line, False
                self.training &= line.kind is Kind.SAVING

    def _in_sample(self, place: int, label: Origin, body: str) -> bool:
        return is_below_title(self.preceding, place, label, body, self.host_map)

    def _add_last_complaint(self, aborted: Origin, place: int) -> None:
        """Keep the last line of a process that aborted, if it reads as an error that no signature knows."""
        host = self.host_map.host_of(aborted)
        lines = {}
        for line in map(readable, self.preceding.since_step(place).split("\n")):
            label, body = split_labels(line, self.host_map)
            if host is None or self.host_map.host_of(label) in (None, host):
                lines[body] = (line, label)
        said = closing_complaint(list(lines))
        if said and not self._table.match(lines[said][0], said):
            line, label = lines[said]
            self.findings.add(Finding(Kind.ABORT_HINT, _ANY_COMPLAINT, quote(line), quote(said), label))

    def _actors_host(self, place: int) -> tuple[Origin, ...]:
        """Ray gives an actor's address on the line before it says that the actor's node has died."""
        found = _ACTOR_ADDRESS.search(readable(self.preceding.since_step(place).rstrip().rpartition("\n")[2]))
        return (Origin(found[1]),) if found else ()

    def _other_subject(self, finding: Finding, stream: ProcessStream, place: int) -> tuple[Origin, ...]:
        """Whom a fault is about, when that is not simply whoever printed it."""
        if finding.kind is Kind.DEAD:
            return self._actors_host(place)
        if finding.kind not in _OWN_FAULTS or finding.rule.custom:
            return ()
        if stream.traceback and stream.relayed:
            return stream.relayed
        subject = subject_of(finding.origin, finding.message, self.host_map)
        return () if subject == finding.origin else (subject,)

    def _loading_checkpoint(self) -> bool:
        saving = self.transfer is not None and self.transfer.kind is Kind.SAVING
        return not (self.training or saving or self._loaded or self._in_worker)


def _named(groups: dict[str, str]) -> tuple[Origin, ...]:
    if "host" in groups:
        hosts = expand(groups["host"])
        if "alias" in groups:  # another name of the same host
            hosts.append(groups["alias"])
        return tuple(Origin(host=host) for host in hosts[:_MAX_NAMED])
    if "rank" in groups:  # a user's group may have caught something else, and then names nobody
        return tuple(Origin(rank=int(rank)) for rank in numbers(groups["rank"])[:_MAX_NAMED]) or (NOWHERE,)
    return ()
