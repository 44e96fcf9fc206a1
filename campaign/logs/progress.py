"""Steps, losses and announced pauses, read from a trainer's live output."""

import itertools
import re
from dataclasses import replace

from campaign.logs.bars import BarFollower
from campaign.logs.counters import CounterFollower
from campaign.logs.lines import Blocks, Sieve, readable
from campaign.logs.metrics import MetricListener, MetricReader
from campaign.logs.sample_losses import SampleFilter
from campaign.logs.steps import NOT_FINITE_HINT, Parsed, Reading, hints, parse

__all__ = ["ProgressReader", "Reading"]

# No trainer takes so many steps, but a hundred thousand ranks may each log the same one.
LINES_PER_SECOND = 2_000
LINES_AT_ONCE = 10_000
_SAMPLED = 3  # lines of each kind, from a block of a flood

_SAVED = r"(?:check ?point|ckpt|model|state|weights|snapshot|optimizer|shard)"
_BY_PRODUCTS = (
    r"(?:metric|log|stat(?:s|istic|us)|plot|figure|image|config|trace|summar|event|histor|progress)"
)
_CHECKED = r"(?:batch(?!\W*\d)|config|input|arg|schema|setting|shape)"
_WORD = r"(?<![\w/.=-])(?:{})(?![\w/=-]|\.\w)".format
# A sieve uses vector instructions only for a few dozen plain beginnings, so these have one of their own.
_PHASE_HINTS = (
    "saving|Saving|SAVING|saved|Saved|SAVED|heckpoint|riting model|riting weights|riting state",
    "eval|Eval|EVAL|alidat|ALIDAT|val_loss|val loss|val_acc|val acc|ompil|utotun|AUTOTUNE|pload",
)
_SUBJECTS = {
    "save": re.compile(
        _WORD(r"saved|checkpointing|saving(?! (?:\w+ )?" + _BY_PRODUCTS + ")")
        + rf"|\b(?:writ(?:ing|ten)|wrote|save)\b.{{0,40}}{_SAVED}|checkpoint (?:sav|writ|done|complete)"
    ),
    "evaluation": re.compile(
        _WORD(r"eval(?:uat(?:e|ed|ing|ion))?|validat(?:e|ing|ion)(?! (?:the )?" + _CHECKED + ")")
        + r"|\b(?:e?val)[_ ](?:loss|runtime)"
    ),
    "compile": re.compile(_WORD(r"(?:re)?compil(?:ing|ed|ation)|autotun(?:e|ing)") + r"|torch\.compile"),
}
_STARTS = re.compile(
    r"\b(?:saving|writing|checkpointing|evaluating|validating|(?:re)?compiling|autotun\w+|start\w*|begin\w*|"
    r"running|about to)\b|\d%\||^\W*(?:eval(?:uation)?|validation)\b[^:=]*$"
)
_ENDS = re.compile(
    r"\b(?:saved|wrote|written|evaluated|compiled|finished|done|completed?|ended|took|success\w*|failed|"
    r"skip\w*|disabled)\b|100%\||(?:loss|accuracy|ppl|runtime)\W{1,4}\d|loss at"
)
_SETTING = re.compile(
    r"\bevery\b|\bwill\b|\.{5,} \w|(?:activation|gradient)[ _]checkpointing|[:=] ?(?:true|false)\b"
)

_EPOCH_COUNTER = re.compile(r"[Ee]poch[ :=#\[]{0,3}(\d{1,9})(?![.\d])(?: ?(?:/|of) ?(\d{1,9}))?")

Span = tuple[int, int]


class ProgressReader:
    """Turns a stream into readings.

    `announced` is "save", "evaluation" or "compile" while a line since the last step has said that such
    a phase is starting and none has said that it ended.
    """

    def __init__(self, take_metrics: MetricListener | None = None) -> None:
        self._metrics = MetricReader(take_metrics) if take_metrics else None
        self.announced: str | None = None
        self.names_epochs = False  # if so, the steps may count within each epoch
        self._blocks = Blocks()
        self._steps = Sieve(hints())
        self._phases = Sieve(_PHASE_HINTS)
        self._not_finite = Sieve([NOT_FINITE_HINT])
        self._allowance = (0.0, float(LINES_AT_ONCE))  # when it was last topped up, and the lines left
        self._step: int | None = None
        self._epoch: int | None = None
        self._more_epochs = self._crossed_epochs = False
        self._bar: Reading | None = None  # the untitled bar that is taken for training
        self._bar_has_losses = False
        self._other_bar: Reading | None = None
        self._bars = BarFollower()
        self._samples = SampleFilter()
        self._counters = CounterFollower()
        self._names_its_steps = self._untitled_bar_runs = False  # either goes before a mere counter
        self._heading: Reading | None = None  # a step whose metrics follow it, each on an indented line
        self._readings: list[Reading] = []  # of the chunk that is being read

    @property
    def readings_in_chunk(self) -> int:
        """While the metrics' listener is called: how many of the chunk's readings came up to that line."""
        return len(self._readings)

    @property
    def bar_advances(self) -> int:
        """How often a bar other than training's has advanced."""
        return self._bars.advances

    def feed(self, chunk: bytes, now: float | None = None) -> list[Reading]:
        """Given the time, it samples a flood, since a slow reader would hold up the ranks that write."""
        readings = self._readings = []
        for block in self._blocks.feed(chunk):
            steps, phases = self._worth_reading(block, now)
            read_to = 0
            if self._metrics:
                self._metrics.take_indented(block, 0, below_step=False)
            for span in sorted(steps | phases):
                line = readable(block[span[0] : span[1]])
                parsed = parse(line) if span in steps else None
                if parsed and parsed.indented and self._joins_heading(parsed, readings):
                    continue
                if parsed and self._samples.is_quoted(parsed.reading, block, read_to, span[0]):
                    continue
                reading = self._in_context(parsed, now) if parsed else None
                if not reading:
                    self._bars.read(line)
                else:
                    self._note_epoch(block, read_to, span[1])
                    readings.append(
                        replace(reading, more_epochs=True) if self._more_epochs and reading.total else reading
                    )
                    is_heading = parsed and parsed.reading.step is not None and reading.loss is None
                    self._heading = readings[-1] if is_heading and "|" not in line else None
                    self._samples.saw_reading()
                    read_to = span[1]
                    if reading.step is None or reading.step != self._step:  # not a redraw, or another rank
                        self.announced = None
                        self._bars.forget()
                    self._step = reading.step
                if self._metrics:
                    self._read_metrics(self._metrics, line, reading, block, span[1])
                if span in phases:
                    self._note_phase(line.lower(), beside_step=reading is not None)
            self._samples.saw_rest(block, read_to)
            self._note_epoch(block, read_to, len(block))
        return readings

    def _read_metrics(
        self, metrics: MetricReader, line: str, reading: Reading | None, block: str, end: int
    ) -> None:
        if reading is None:
            metrics.take_other_line(line)
        else:
            metrics.take_step_line(line, reading, self._epoch)
            if self._heading:
                metrics.take_indented(block, end + block.startswith("\n", end), below_step=True)

    def _joins_heading(self, parsed: Parsed, readings: list[Reading]) -> bool:
        """Add an indented metric to the step above it. False if the line is a reading of its own."""
        heading, metric = self._heading, parsed.reading
        if metric.loss is not None and (heading is None or heading.loss is not None or parsed.counter):
            return False
        if heading is not None:
            if metric.loss is None:
                self._heading = replace(heading, grad_norm=metric.grad_norm)
            else:
                norm = heading.grad_norm if metric.grad_norm is None else metric.grad_norm
                self._heading = replace(heading, loss=metric.loss, grad_norm=norm, name=metric.name)
            if readings and readings[-1] is heading:
                readings.pop()
            readings.append(self._heading)
        return True

    def _note_epoch(self, block: str, start: int, end: int) -> None:
        """Follow the last mention of an epoch, such as `Epoch 3/50`, on a step's line or between two."""
        place = block.rfind("poch", start, end)
        if place > 0 and (epoch := _EPOCH_COUNTER.match(block, place - 1)):
            self.names_epochs = True
            number, before = int(epoch[1]), self._epoch
            # Steps that go on into the next epoch either start over, which shows, or count the whole run.
            self._crossed_epochs |= self._step is not None and before is not None and number == before + 1
            self._epoch, self._more_epochs = number, epoch[1] != epoch[2] and not self._crossed_epochs

    def _worth_reading(self, block: str, now: float | None) -> tuple[set[Span], set[Span]]:
        then, left = self._allowance
        left = min(LINES_AT_ONCE, left + ((now or 0) - then) * LINES_PER_SECOND)
        if now is None or left > 0:
            steps, phases = set(self._steps.spans(block)), set(self._phases.spans(block))
            self._allowance = (now or 0, left - len(steps | phases))
            return steps, phases
        steps, not_finite, phases = (
            set(itertools.islice(sieve.spans(block, backwards=True), _SAMPLED))
            for sieve in (self._steps, self._not_finite, self._phases)
        )
        return steps | not_finite, phases

    def _in_context(self, parsed: Parsed, now: float | None) -> Reading | None:
        reading = parsed.reading
        if parsed.untitled_bar:
            self._untitled_bar_runs = reading.step != reading.total
            return self._from_untitled_bar(reading)
        if parsed.counter and not (self._names_its_steps or self._untitled_bar_runs):
            if counter := self._counters.believe(parsed.counter, reading.loss, now or 0):
                self.names_epochs |= counter.per_epoch
                return replace(reading, step=counter.step, total=counter.total, more_epochs=counter.per_epoch)
            return reading
        if reading.step is not None:
            self._names_its_steps |= reading.loss is not None
            if self._bar and reading.total == self._bar.total:
                self._bar, self._bar_has_losses = reading, True
            elif not self._bar or reading.step != self._bar.step:
                # The trainer numbers its own lines, so untitled bars count something else.
                self._bar, self._bar_has_losses = Reading(total=reading.total), True
            return reading
        if self._other_bar and not self._bar_has_losses:
            self._bar = self._other_bar
        if self._bar is None:
            return reading
        self._bar_has_losses = True
        return replace(reading, step=self._bar.step, total=self._bar.total)

    def _from_untitled_bar(self, bar: Reading) -> Reading | None:
        """A bar of another length inside the training bar is an evaluation."""
        known = self._bar
        if (
            known is None
            or bar.total == known.total
            or (known.step == known.total and not self._bar_has_losses)
        ):
            self._bar, self._other_bar = bar, None
            return bar
        running = bar.step != bar.total
        self._other_bar = bar if running else None
        self.announced = "evaluation" if running else None
        return None

    def _note_phase(self, line: str, beside_step: bool) -> None:
        if _SETTING.search(line):
            return
        for phase, subject in _SUBJECTS.items():
            if not subject.search(line):
                continue
            start, end = _STARTS.search(line), _ENDS.search(line)
            # "Training done, saving the model" starts a save; "Finished saving" ends one.
            if start and (not end or re.search(r"[,.;!]", line[end.end() : start.start()])):
                self.announced = phase
                return
            if end and self.announced == phase and not beside_step:
                self.announced = None
