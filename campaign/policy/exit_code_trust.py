"""Whether a command's exit status is the trainer's own, or that of a wrapper that may hide a crash."""

import os
import re
import shlex

_TRAINER = re.compile(r"python[\d.]*|torchrun")
_PASSES_ON = {"exec", "env", "time", "nice"}
_SET_UP = {"cd", "export", "source", ".", "module", "ml", "conda", "set", "unset", "ulimit", "mkdir", "echo"}
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OPERATORS = "();|&\n"
_LONGEST = 1 << 15  # shlex takes quadratic time over one long word


def ends_as_its_trainer(command: str | tuple[str, ...] | None) -> bool:
    """None is a function or a recipe. In doubt the answer is no, which leaves the verdict to the log."""
    if not isinstance(command, str):
        return command is None or bool(_TRAINER.fullmatch(_program(list(command))))
    if len(command) > _LONGEST:
        return False
    text = re.sub(r"\\\n|(?<=[<>])&", " ", command.strip())  # `2>&1` starts nothing in the background
    lexer = shlex.shlex(text, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    words: list[str] = []
    only_set_up = True
    try:
        for token in lexer:
            if not token or token.strip(_OPERATORS):
                words.append(token)
                continue
            only_set_up &= _program(words) in {"", *_SET_UP}
            if token.strip() != "&&" and (token.strip(";\n") or not only_set_up):
                return False
            words = []
    except ValueError:
        return False
    return bool(_TRAINER.fullmatch(_program(words)))


def _program(words: list[str]) -> str:
    named = (word for word in words if word not in _PASSES_ON and not _ASSIGNMENT.match(word))
    return os.path.basename(next(named, ""))
