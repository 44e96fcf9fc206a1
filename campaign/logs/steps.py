"""The step and the loss in one line of a trainer's output."""

import functools
import logging
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from campaign.frameworks import StepLine, registry
from campaign.logs.counters import COUNT, Counter, find_counter, read_count
from campaign.logs.lines import COLOUR, with_zeros
from campaign.logs.own_words import own_words

log = logging.getLogger(__name__)

_GAP = rf"""(?:[ \t"':=#\[]|{COLOUR})*"""
_LOSS_KEY = r"(?:loss|Loss|LOSS)(?:[ _/][tT]rain(?:/total)?)?"
LOSS_HINT = rf"{_LOSS_KEY}{_GAP}(?:[-+.0-9]|nan|NaN|Nan|NAN|inf|Inf|INF|tensor|np\.)"
NOT_FINITE_HINT = rf"{_LOSS_KEY}{_GAP}(?:tensor\(|np\.float[0-9]+\()?[-+]?(?:nan|NaN|Nan|NAN|inf|Inf|INF)"
STEP_HINT = rf"(?:step|Step|STEP|iter|Iter|ITER|update)(?:s|ation|ATION)?{_GAP}[0-9]"
BAR_HINT = r"%\||/\? \[|it \[[0-9]"
NORM_HINT = "norm="  # a gradient norm on a line of its own

_NUMBER = r"([-+]?(?:(?:\d++\.?\d*+|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b))"
_VALUE = rf"""["']?\s*+[:=]?\s*+["']?(?:tensor\(|np\.float\d+\()?{_NUMBER}"""
_STEP = re.compile(
    r"(?=[tgGocsSiInu])(?<![\w/.-])(?P<key>(?:(?:train(?:ing|er)?|global|Global|optim(?:izer)?|current)[_/]){0,2}"
    r"(?:[sS]teps?|STEP|[iI]ter(?:ation)?|ITER(?:ATION)?|num_updates|update))"
    rf"""["']?\s*+(?P<sign>[:=#])?\s*+["'\[]?\s*+(?P<step>{COUNT})(?:\.0+)?(?![\w%]|[.:-]\d| ?m?s\b(?!=))"""
    rf"(?:\s*+(?:/|of)\s*+(?P<total>{COUNT}))?"
)
_LOSS = re.compile(rf"{_LOSS_KEY}{_VALUE}")
_GRAD_NORM = re.compile(rf"(?:[gG]rad(?:ient)?[_ -]?[nN]orm|gnorm|\| norm){_VALUE}")
_NORM_LINE = re.compile(rf"(?:\w+/)?(?:total[ _])?grad[ _]norm{_VALUE}$")
_REWARD = re.compile(rf"(?:[rR]ewards?|[rR]eturns?|_rew)(?:[_/](?:mean|avg))?{_VALUE}")
_BAR = re.compile(r"(?<!\d)\d{1,3}%\|[^|]*\|\s*+(\d{1,12})/(\d{1,12}) \[([^\]]*)")
_OPEN_BAR = re.compile(r"(?:\|[^|]*\|\s*+|(?<![\w.]))(\d{1,12})(?:/\?|it) \[(\d[^\]]*)")  # of unknown length

_LAST_WORD = re.compile(r"[A-Za-z][\w/.-]*[ _/.-]$|[A-Za-z]+$")
_TRAINING_LOSS = re.compile(
    r"(?i)(?:(?:train(?:ing)?|lm|total|avg|average|mean|global|reduced|running|step|batch|per_token|ce|"
    r"loss_metrics|actor|pg|gpt|learning|cross_?entropy)[ _/.-]?)+"
)
_OTHER_LOSS = re.compile(
    r"(?i)\b(?:val|eval|test|dev|held|hold|best|min|max|target|aux|z|balancing|kl|final)"
)
_VALIDATION_GROUP = re.compile(r"(?i)(?<![a-z])(?:e?val|validation|test)/\S* ?$")  # as in `eval/c4/CE loss`
_VALIDATION = re.compile(
    r"(?i)(?<![a-z/])(?:val|valid(?:at(?:e|ion|ing))?|eval(?:uat\w+)?|test(?:ing)?)\b(?![./=])|\[eval="
)
_QUALIFIED = re.compile(
    r"(?i)\b(?:per|max|min|total|every|each|warm-?up|start(?:ing)?|end|last|first|final|best|initial|save|"
    r"log(?:ging)?|decay|job|from|until|to|of|accumulation|time)[ :]$"
)
_NOT_TRAINING = re.compile(
    r"(?i)(?<![a-z/])(?:sav(?:e|ed|ing)|(?:down|up)?load(?:ed|ing)?|resum\w+|restor\w+|checkpoint\w*|tokeni[sz]\w+|"
    r"(?:pre)?process(?:ing)|prepar\w+|install\w*|build\w*|compil\w+|fetch\w+|convert\w+|generat\w+|config\w*|"
    r"namespace|\w{0,30}arguments|args|\w{0,30}error|failed|slurm\w*|srun|waiting|retry\w*)\b(?![_/.]\w|=\d)"
)
_LABELS = re.compile(r"(?:\s*+(?:\[[^\]]*\]:?|<std\w+>:|\d+:|(?=[^\s\d]*+\d)[\w.-]++ \d+:))*\s*+")
_TRAINING_BAR = re.compile(
    r"(?i)\b(?:train(?:ing)?|steps?|epoch|iter\w*|fine-?tuning|pretraining|sft|grpo)\b"
)
_DRAWN_BAR = re.compile(r"%\|[^|]*\|[^\]]*\]?")
# What may stand before a loss without naming it: a key with its number, and a word with digits or of a path.
_NO_NAME = re.compile(
    r"""(?<![\w/.-])[\w/.-]++["']?[ :=]++["']?[-+.]?0[\w.+-]*+|(?<![\w/.-])[a-z_-]*+[0/.][\w/.-]*+"""
)
_COMMON_WORD = re.compile(
    r"info|debug|warn(?:ing)?|error|notice|std(?:out|err)|rank|epoch|steps?|iter(?:ation)?|train(?:ing)?|"
    r"[ap]m|utc|mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|"
    r"m?s|sec|min|h|it|nan|inf|none|true|false"
)
_EPOCH = re.compile(r"(?i)\bepoch:? *\[?(\d{1,6})")


@dataclass(frozen=True)
class Reading:
    """What one line says about training."""

    step: int | None = None
    loss: float | None = None
    grad_norm: float | None = None
    total: int | None = None
    reward: float | None = None
    name: str = field(default="", compare=False)  # of the loss, such as "critic" in `[critic] loss: 2.1`
    more_epochs: bool = field(default=False, compare=False)  # `total` may then be only this epoch's


class Parsed(NamedTuple):
    reading: Reading
    untitled_bar: bool = False  # HF's training and evaluation bars look alike
    counter: Counter | None = None  # what may be the step, where the line names none
    indented: bool = False  # it names no step, and may be a metric of the step above it


def hints() -> list[str]:
    """Patterns for a Sieve: every line that `parse` accepts matches one of them."""
    own = ("".join(rf"\x{ord(letter):02x}" for letter in line.hint) for line in _step_lines())
    return [LOSS_HINT, STEP_HINT, BAR_HINT, NORM_HINT, *own]


@functools.cache
def _step_lines() -> tuple[StepLine, ...]:
    return tuple(line for framework in registry.installed().values() for line in framework.step_lines)


def _is_summary(line: str) -> bool:
    return any(hint in line for each in registry.installed().values() for hint in each.summary_hints)


def _in_framework_format(line: str) -> Reading | None:
    for known in _step_lines():
        if known.hint in line and (match := re.search(known.pattern, line)):
            groups = {name: text for name, text in match.groupdict().items() if text}
            try:
                return Reading(
                    read_count(groups["step"]),
                    float(groups["loss"]) if "loss" in groups else None,
                    float(groups["grad_norm"]) if "grad_norm" in groups else None,
                    read_count(groups["total"]) if "total" in groups else None,
                )
            except (KeyError, ValueError) as error:
                log.debug(f"The pattern {known.pattern!r} matched what is no number: {error!r}")
    return None


def parse(line: str) -> Parsed | None:
    """What a line says about training, if anything. The frameworks' own formats are tried first."""
    if reading := _in_framework_format(line):
        return Parsed(reading)
    line = own_words(line)
    match, other_loss = _loss(line)
    loss, name = (float(match[1]), _name(line[: match.start()])) if match else (None, "")
    gain = _REWARD.search(line) if "ew" in line or "eturn" in line else None
    reward = float(gain[1]) if gain else None
    norm = _GRAD_NORM.search(line)
    grad_norm = float(norm[1]) if norm else None
    if other_loss and loss is None:
        return None
    if counter := _counter(line, measured=loss is not None or grad_norm is not None):
        total = read_count(counter["total"]) if counter["total"] else None
        return Parsed(Reading(read_count(counter["step"]), loss, grad_norm, total, reward, name))
    if "%|" in line and (bar := _BAR.search(line)):
        return _from_bar(line, bar, Reading(None, loss, grad_norm, None, reward, name))
    if " [" in line and (bar := _OPEN_BAR.search(line)):
        return _from_open_bar(line, bar, Reading(None, loss, grad_norm, None, reward, name))
    start = _LABELS.match(line).end()  # type: ignore[union-attr]  # it matches nothing too
    indented = line.endswith(("  ", "\t", "\t "), 0, start)
    if match is None:
        is_norm = indented and _NORM_LINE.match(line, start)
        return Parsed(Reading(grad_norm=grad_norm), indented=True) if is_norm else None
    if _is_summary(line) or _NOT_TRAINING.search(line):
        return None
    guess = find_counter(line, match.start())
    if _VALIDATION.search(line, 0, match.start() if guess else len(line)):
        return None
    return Parsed(Reading(None, loss, grad_norm, None, reward, name), counter=guess, indented=indented)


def _name(before: str) -> str:
    """The words before a loss that stay the same from step to step and from rank to rank."""
    return _words(with_zeros(before[-200:]))


@functools.lru_cache(maxsize=256)
def _words(before: str) -> str:
    text = _NO_NAME.sub(" ", _DRAWN_BAR.sub(" ", before).lower())
    return " ".join(word for word in re.findall(r"[a-z]+", text) if not _COMMON_WORD.fullmatch(word))


def _loss(line: str) -> tuple[re.Match[str] | None, bool]:
    """The training loss, and whether the line holds a validation loss."""
    validation = False
    for match in _LOSS.finditer(line):
        if not line[max(0, match.start() - 2) : match.start()].strip(" '\"{|,0123456789"):
            return match, validation
        before = _LAST_WORD.search(line, max(0, match.start() - 40), match.start())
        word = before[0] if before else ""
        if "/" in line and _VALIDATION_GROUP.search(line, max(0, match.start() - 120), match.start()):
            validation = True
        elif _OTHER_LOSS.match(word) or _OTHER_LOSS.match(word.rpartition("/")[2]):
            validation = validation or word.lower().startswith(("val", "eval", "test", "dev", "held", "hold"))
        elif not word or word.endswith(" ") or _TRAINING_LOSS.fullmatch(word):
            return match, validation
    return None, validation


def _counter(line: str, measured: bool) -> re.Match[str] | None:
    """The step counter. Without a loss beside it, it must not look like prose or a setting."""
    best = None
    for match in _STEP.finditer(line):
        before = line[max(0, match.start() - 120) : match.start()]
        if (
            before[-2:-1].isalpha()
            and _QUALIFIED.search(before[-16:])
            and not (measured and before.endswith("of "))
        ):
            continue
        lower = before.lower()
        if best is None and ("val" in lower or "test" in lower) and _VALIDATION.search(before):
            return None
        if not measured:
            plain = match["sign"] or match["total"] or not before[-2:].strip()[-1:].isalpha()
            if not plain or match["key"].endswith(("steps", "Steps", "STEP", "update")):
                continue
        if match["key"].lower().startswith("global"):
            best = match
            break
        follows_iteration = (
            best and "ter" in best["key"] and not line[best.end() : match.start()].strip(" ,|")
        )
        best = match if follows_iteration else best or match  # `iter 40 step 10` counts micro-batches first
        if "lobal" not in line and "ter" not in best["key"]:
            break
    if best and not measured and (_NOT_TRAINING.search(line) or _VALIDATION.search(line)):
        return None
    return best


def _from_bar(line: str, bar: re.Match[str], values: Reading) -> Parsed | None:
    loss = values.loss
    title, step, total = _title(line, bar), int(bar[1]), int(bar[2])
    if not step or _is_other_work(line, title):
        return None
    if loss is None and not any(unit in bar[3] for unit in ("it/s", "s/it", "step", "batch")):
        return None
    if epoch := _EPOCH.search(title):  # the bar starts again with each epoch, but steps must go up
        return Parsed(replace(values, step=int(epoch[1]) * total + step))
    if title and loss is None and not _TRAINING_BAR.search(title):
        return None
    return Parsed(replace(values, step=step, total=total), untitled_bar=not title and loss is None)


def _from_open_bar(line: str, bar: re.Match[str], values: Reading) -> Parsed | None:
    """tqdm's `40/?` or `40it`. Only a loss or its title tells it from a loop over files."""
    title, step = _title(line, bar), int(bar[1])
    is_training = values.loss is not None or _TRAINING_BAR.search(title)
    if not step or not is_training or _is_other_work(line, title):
        return None
    return Parsed(replace(values, step=step))


def _title(line: str, bar: re.Match[str]) -> str:
    labels = _LABELS.match(line)
    return line[labels.end() if labels else 0 : bar.start()].strip()


def _is_other_work(line: str, title: str) -> bool:
    return _is_summary(line) or bool(_VALIDATION.search(title) or _NOT_TRAINING.search(title))
