"""What the text of a command says about the programs in it, and how to make bash tell how each one ended."""

import logging
import os
import re
import shlex
from collections.abc import Sequence

from campaign.node.command import is_one_call
from campaign.node.launch_files import WrapperPlan
from campaign.node.variables import EXIT_PIPE_VARIABLE

_LONGEST = 1 << 15  # shlex takes quadratic time over one long word
_OPERATORS = "();|&\n"
_OPERATOR = re.compile(r"&&|\|\||\|&|[();|&\n]")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PYTHON = re.compile(r"python[\d.]*t?|torchrun")

_PASSES_ON = {"exec", "env", "time", "nice", "nohup", "then", "else", "do", "{"}
_SETS_UP = {"cd", "export", "source", ".", "module", "ml", "conda", "set", "unset", "ulimit", "mkdir"}
_DOES_NO_WORK = {"", "echo", "printf", "true", ":", "exit", "date", "sleep", "wait", "fi", "done", "}"}
_LOOPS = {"for", "while", "until"}
_TESTS = {"if", "elif", "while", "until", "!"}
_ENDS_A_BLOCK = {"fi", "done", "esac", "}"}
_RUNS_UNSEEN_CODE = {"source", ".", "eval", "trap"}
_SHELLS = {"bash", "sh", "zsh", "ksh", "dash"}
_ANSWERS_BY_STATUS = {
    "grep",
    "egrep",
    "fgrep",
    "rg",
    "diff",
    "cmp",
    "test",
    "[",
    "which",
    "pgrep",
    "ls",
    "cat",
}

# Before each command, bash writes the statuses of the last pipeline to the shim if one is not 0. A DEBUG
# trap leaves `$?`, signal handling and the `exec` of a last command as they are, which an EXIT trap does
# not. Its last argument keeps `$_`, and its redirection hides it from `set -x`.
_REPORT_STATUSES = (
    "campaign_note() { case $1 in *[1-9]*) "
    f'echo "shell $1" >&"${{{EXIT_PIPE_VARIABLE}%:*}}" || :;; esac; }}; '
    """trap '{ campaign_note "${PIPESTATUS[*]-}" "$_"; } 2>/dev/null' DEBUG; """
)

log = logging.getLogger(__name__)

Pipeline = list[list[str]]  # the words of each command in it


class ShellCommand:
    """A rough reading of a command line. What it cannot make out counts as a script that may do anything."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = list(argv)
        self._text = argv[2] if len(argv) == 3 and tuple(argv[:2]) == ("bash", "-c") else None
        self._pipelines: list[Pipeline] = [[self._argv]]
        self._operators: set[str] = set()
        self._goes_on_after: set[str] = set()  # programs that stand before a `;` or a new line
        self._understood = self._text is None or self._read(self._text)
        self._programs = {_program(words) for pipeline in self._pipelines for words in pipeline}

    def _read(self, text: str) -> bool:
        if len(text) > _LONGEST or "<<" in text:
            return False
        text = re.sub(r"(?m)^\s*#.*$|\\\n|(?<=[<>])&|&(?=>)", " ", text).strip()  # `2>&1` is no operator
        lexer = shlex.shlex(text, posix=True, punctuation_chars=_OPERATORS)
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
        try:
            tokens = list(lexer)
        except ValueError as error:
            log.debug("The command is not taken apart: %s", error)
            return False
        pipelines: list[Pipeline] = [[[]]]
        for token in tokens:
            if not token or token.strip(_OPERATORS):
                pipelines[-1][-1].append(token)
                continue
            for operator in _OPERATOR.findall(token):
                if operator == "\n" and not pipelines[-1][-1]:
                    continue  # an empty line, or one that ends in an operator
                self._operators.add(operator)
                if operator in (";", "\n"):
                    self._goes_on_after.update(_program(each[0]) for each in pipelines)
                if operator in ("|", "|&"):
                    pipelines[-1].append([])
                else:
                    pipelines.append([[]])
        self._pipelines = [pipeline for pipeline in pipelines if any(pipeline)] or [[[]]]
        return True

    @property
    def _may_hide_a_status(self) -> bool:
        """Whether bash itself may go on, or exit with 0, after a program has failed."""
        if self._text is None or is_one_call(self._text):
            return False
        return not self._understood or bool(self._operators - {"&&"})

    @property
    def argv(self) -> list[str]:
        """The same command, with bash made to report each failure where one could be hidden."""
        if self._text is None or not self._may_hide_a_status:
            return self._argv
        last = self._pipelines[-1]
        ends_unreported = len(last) > 1 or _program(last[0]) in _ENDS_A_BLOCK
        is_whole = (
            self._understood and bool(last[-1]) and not self._text.rstrip().endswith(("\\", "&&", "||"))
        )
        # A bare `exit` keeps the status, and runs the trap once more.
        return [
            "bash",
            "-c",
            _REPORT_STATUSES + self._text + ("\nexit" if ends_unreported and is_whole else ""),
        ]

    def wrapper(self) -> WrapperPlan | None:
        """What the shim needs to find a hidden failure. None for a command that cannot hide one."""
        working = self._programs - _SETS_UP - _DOES_NO_WORK
        if not self._may_hide_a_status and all(_PYTHON.fullmatch(program) for program in working):
            return None
        scripted = (
            not self._understood
            or not self._may_hide_a_status
            or any(program in _SHELLS or program.endswith(".sh") for program in working)
        )
        piped = [pipeline for pipeline in self._pipelines if len(pipeline) > 1]
        return {
            "sees_all": self._understood
            and self._may_hide_a_status
            and self._operators.isdisjoint("(&")
            and self._programs.isdisjoint(_RUNS_UNSEEN_CODE),
            "kills": scripted or bool(re.search(r"\bp?kill(all)?\b", self._text or "")),
            "tolerates": scripted or "||" in self._operators or not self._programs.isdisjoint(_TESTS),
            "pipes_to_tee": self._understood and all(_only_logs(pipeline) for pipeline in piped),
        }

    @property
    def shows_every_failure(self) -> bool:
        """Whether a trainer's failure is sure to come out as the exit code or as a hidden failure."""
        plan, working = self.wrapper(), self._programs - _SETS_UP - _DOES_NO_WORK - {"tee"}
        is_watched = plan is None or (plan["sees_all"] and plan["pipes_to_tee"] and not plan["tolerates"])
        return is_watched and all(_PYTHON.fullmatch(program) for program in working)

    @property
    def ends_in_a_python(self) -> bool:
        """Whether its last program is a Python, and nothing but set-up can fail before that unnoticed."""
        return (
            self._understood
            and self._operators <= {"&&", ";", "\n"}
            and self._goes_on_after <= _SETS_UP | {"", "echo"}
            and bool(_PYTHON.fullmatch(_program(self._pipelines[-1][0])))
        )

    def may_go_on_after(self, program: str | None) -> bool:
        """Whether work may follow the Python script or module of this name; for None, follow any program."""
        if not self._understood or not self._programs.isdisjoint(_LOOPS):
            return True
        pipelines = list(self._pipelines)
        while len(pipelines) > 1 and _program(pipelines[-1][0]) in _DOES_NO_WORK:
            pipelines.pop()
        *earlier, last = pipelines
        earlier = [each for each in earlier if _program(each[0]) not in _SETS_UP | _DOES_NO_WORK]
        if program and _names(last[0], program):
            return any(_names(words, program) for pipeline in earlier for words in pipeline)
        return bool(earlier) or not any(_PYTHON.fullmatch(os.path.basename(word)) for word in last[0])


def ends_as_its_trainer(command: str | tuple[str, ...] | None) -> bool:
    """Whether the exit status is the trainer's own. In doubt it is not, which leaves the verdict to the log.

    None is a function or a recipe.
    """
    if command is None:
        return True
    return ShellCommand(("bash", "-c", command) if isinstance(command, str) else command).ends_in_a_python


def _program(words: list[str]) -> str:
    named = (word for word in words if word not in _PASSES_ON and not _ASSIGNMENT.match(word))
    return os.path.basename(next(named, ""))


def _names(words: list[str], program: str) -> bool:
    return any(os.path.basename(word) == program for word in words)


def _only_logs(pipeline: Pipeline) -> bool:
    return _program(pipeline[-1]) == "tee" and _program(pipeline[0]) not in _ANSWERS_BY_STATUS
