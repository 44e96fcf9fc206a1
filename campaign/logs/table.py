"""Loads the signatures, which are regular expressions for known messages, and matches lines against them.

The built-in ones are in two folders. Running jobs of the first release read `signatures/` too, and fail on a
kind or a placeholder that they do not know, so signatures that need a newer one are in `signatures_v2/`.
"""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

from campaign.logs.kinds import Kind
from campaign.logs.lines import COLOUR, Sieve
from campaign.logs.literals import required_literals
from campaign.spec.stage import Signature

_FOLDERS = ("signatures", "signatures_v2")
_PLACEHOLDERS = {
    "<HOST>": r"(?P<host>[A-Za-z0-9][\w.-]{0,200}(?<![.-]))",
    "<HOSTS>": r"(?P<host>[A-Za-z0-9][\w.-]{0,200}(?:\[[\d,-]+\])?(?<![.-]))",
    "<REPORTER>": r"(?P<reporter>[A-Za-z0-9][\w.-]{0,200}(?<![.-]))",
    "<RANK>": r"(?P<rank>\d{1,7})",
    "<RANKS>": r"(?P<rank>\d{1,7}(?:, ?\d{1,7})*)",
    "<CODE>": r"(?P<code>-?\d{1,4})",
    "<SIGNAL>": r"(?P<signal>\d{1,2})",
    "<...>": r".{0,300}?",
}
# A user's scope, without and with a group that names the culprit.
_USER_KINDS = {
    "hardware": (Kind.DEVICE, Kind.DEVICE),
    "fabric": (Kind.ROUTE, Kind.LINK),
    "storage": (Kind.STORAGE, Kind.DETACHED),
    "software": (Kind.SOFTWARE, Kind.SOFTWARE),
    "dynamics": (Kind.DIVERGED, Kind.DIVERGED),
    "scheduler": (Kind.PREEMPTED, Kind.PREEMPTED),
    "none": (Kind.HARMLESS, Kind.HARMLESS),
}
_WORDS = re.compile(r"[A-Za-z0-9_]+|.")
_SHAPES_KEPT = 2048


@dataclass(frozen=True, eq=False)
class Rule:
    """One signature, and the kind of evidence that a matching line is."""

    kind: Kind
    pattern: str
    literals: tuple[str, ...]  # a matching line holds one of these; empty if nothing is certain
    custom: bool = False  # from the user's campaign file

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    def message_start(self, text: str, match_start: int) -> int:
        """Where the message itself begins, since a pattern with `^` may also match the words before it."""
        if match_start or not self.pattern.startswith("^"):
            return match_start
        return min((text.find(literal) for literal in self.literals if literal in text), default=0)

    def __deepcopy__(self, memo: object) -> "Rule":
        return self  # rules are compared by identity


@cache
def built_in_rules() -> tuple[Rule, ...]:
    """The rules of the signature files, in the order in which they are tried."""
    rules = []
    found = (file for folder in _FOLDERS for file in (files(__package__) / folder).iterdir())
    for file in sorted(found, key=str):
        for program in tomllib.loads(file.read_text("utf-8")).values():
            for kind, patterns in program.items():
                for pattern in patterns:
                    for placeholder, meaning in _PLACEHOLDERS.items():
                        pattern = pattern.replace(placeholder, meaning)
                    rules.append(Rule(Kind(kind), pattern, required_literals(pattern)))
    order = list(Kind)
    return tuple(sorted(rules, key=lambda rule: order.index(rule.kind)))


class SignatureTable:
    """The user's signatures, and then the built-in ones."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        rules = (*map(_user_rule, signatures), *built_in_rules())
        wanted = [rule for rule in rules if rule.kind is not Kind.HARMLESS]
        self.sieve = Sieve(dict.fromkeys(pattern for rule in wanted for pattern in _sieve_patterns(rule)))
        self._index = [(_shape(text), rule) for rule in rules for text in rule.literals or ("",)]
        self._candidates: dict[str, list[Rule]] = {}

    def match(self, line: str, body: str) -> tuple[Rule, re.Match[str]] | None:
        """The first rule that fits. `body` is the line without the launcher's labels."""
        shape = _shape(line)  # a flood of messages differs only in its numbers
        candidates = self._candidates.get(shape)
        if candidates is None:
            if len(self._candidates) >= _SHAPES_KEPT:
                self._candidates.clear()
            candidates = self._candidates[shape] = [rule for text, rule in self._index if text in shape]
        for rule in candidates:
            whole = rule.custom or rule.kind in (Kind.EXIT, Kind.DEAD)  # these may start with a host
            if match := rule.regex.search(body) or (whole and rule.regex.search(line)):
                return rule, match
        return None


@cache
def table_for(signatures: tuple[Signature, ...]) -> SignatureTable:
    return SignatureTable(signatures)


def _shape(text: str) -> str:
    """The text without digits or case, which is the same for all copies of a message."""
    return text.encode("utf-8", "replace").translate(None, b"0123456789").decode().lower()


def _user_rule(signature: Signature) -> Rule:
    names_culprit = not {"host", "rank"}.isdisjoint(re.compile(signature.pattern).groupindex)
    anonymous, naming = _USER_KINDS[signature.scope]
    kind = naming if names_culprit else anonymous
    return Rule(kind, signature.pattern, required_literals(signature.pattern), custom=True)


def _sieve_patterns(rule: Rule) -> list[str]:
    """The rule's literals, with room for colour codes between their words."""
    if not rule.literals:
        return ["."]
    flags = "i-u" if rule.pattern.startswith("(?i") else ""
    spelt = (
        COLOUR.join(
            word if word[0].isalnum() else rf"\x{ord(word[0]):02x}{word[1:]}" for word in _WORDS.findall(text)
        )
        for text in rule.literals
    )
    return [f"(?{flags}:{pattern})" for pattern in spelt]
