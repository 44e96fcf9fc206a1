"""The shapes of row that sft, grpo and evaluate take."""

import json
import unicodedata
from dataclasses import dataclass
from typing import Any

from campaign_recipes.data.files import Row

Messages = list[dict[str, Any]]

_ANSWERS = ("completion", "answer", "response")
_ROLES = {"system": "system", "tool": "tool", "user": "user", "human": "user"} | dict.fromkeys(
    ("assistant", "gpt", "model"), "assistant"
)


@dataclass(frozen=True)
class Example:
    """A row's prompt and answer, whichever keys it had them under."""

    prompt: str | Messages  # text goes to the model as it is; messages go through the chat template
    answer: str | Messages | None
    row: Row

    @property
    def answer_text(self) -> str | None:
        """What a reward compares with: a row may have a worked completion and also a short `answer`."""
        if isinstance(short := self.row.get("answer"), str | int | float):
            return short if isinstance(short, str) else json.dumps(short)
        return self.answer[-1]["content"] if isinstance(self.answer, list) else self.answer


def example(row: Row) -> Example:
    """A prompt, with its answer if the row has one. Raises ValueError with what is wrong."""
    key = next((key for key in _ANSWERS if row.get(key) is not None), None)
    if row.get("messages") is not None:
        messages = _messages(row, "messages")
        if messages[-1]["role"] == "assistant":
            return Example(messages[:-1], messages[-1:], row)
        prompt: str | Messages = messages
    elif isinstance(row.get("prompt"), str):
        prompt = row["prompt"]
    elif row.get("prompt") is not None:
        prompt = _messages(row, "prompt")
    else:
        raise ValueError(f"it needs `prompt` or `messages`, and has {describe_keys(row)}")
    return Example(prompt, _answer(row, key, chat=not isinstance(prompt, str)) if key else None, row)


def with_answer(row: Row) -> Example:
    """An example that has an answer. A chat may trail off after the assistant's last turn."""
    found = example(row)
    if found.answer is not None:
        return found
    if not row.get("messages") or isinstance(found.prompt, str):
        raise ValueError(f"it needs a `completion`, and has {describe_keys(row)}")
    turns = [at for at, message in enumerate(found.prompt) if message["role"] == "assistant"]
    if not turns:
        raise ValueError("it needs a message whose role is `assistant`")
    return Example(found.prompt[: turns[-1]], [found.prompt[turns[-1]]], row)


def describe_keys(row: Row) -> str:
    return (
        ", ".join(f"`{key}`" if value is not None else f"a null `{key}`" for key, value in row.items())
        or "no keys"
    )


def _answer(row: Row, key: str, *, chat: bool) -> str | Messages:
    value = row[key]
    if isinstance(value, list) and chat and value and isinstance(value[0], dict):
        messages = _messages(row, key)
        if messages[-1]["role"] != "assistant":
            raise ValueError(f"`{key}` must end with a message from the assistant")
        return messages
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _messages(row: Row, key: str) -> Messages:
    if not isinstance(row[key], list) or not row[key]:
        raise ValueError(f"`{key}` must be a list of messages, not {json.dumps(row[key])[:40]}")
    messages = []
    for number, message in enumerate(row[key], 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} of `{key}` needs a `role` and a `content`")
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise ValueError(f"message {number} of `{key}` needs text as its `content`")
        messages.append(message | {"role": _role(message["role"]), "content": content or ""})
    return messages


def _role(typed: str) -> str:
    """A reply from `Assistant` must not silently go untaught. Other roles are the template's business."""
    return _ROLES.get(unicodedata.normalize("NFKC", typed).strip(" .:").lower(), typed)
