"""The shapes of row that sft, grpo and evaluate take."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from campaign_recipes.data.files import Row
from campaign_recipes.data.messages import (
    MEDIA,
    REASONING,
    Messages,
    drop_foreign_arguments,
    flag,
    is_learned,
    is_reply,
    read_messages,
    read_tools,
    structured,
)

# Of each kind of column, the first that a row has is read.
_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "question", "problem", "query", "input")
_DETAILS = ("input", "context", "passage")
_CHOICES = ("choices", "options")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
_TOOLS = ("tools", "functions")
_COMPLETIONS = ("completion", "answer", "response", "output", "solution")  # after a `prompt`
_REPLIES = ("completion", "output", "response", "solution", "answer")  # `answer` is often the result alone
_PROMPTS = ("messages", "prompt", *_CHATS[1:], *_QUESTIONS)
_WEIGHTS = ("weight", "weights", "sample_weight", "loss_weight", "loss_scale", "loss_mask")
_CALLS = ("tool_calls", "function_call")
# What a column that the user names takes the place of.
_RIVALS = {"question": _PROMPTS[:-1], "prompt": ("messages",)}


@dataclass(frozen=True)
class Example:
    """A row's prompt and answer, whichever keys it had them under."""

    prompt: str | Messages  # text goes to the model as it is; messages go through the chat template
    answer: str | Messages | None
    row: Row
    every_reply: bool = False  # whether the replies within `prompt` are learned too
    tools: list[Any] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    unread: tuple[str, ...] = ()  # the row's other columns
    written_calls: str | None = None  # a last reply that calls tools, as the model would write it

    @property
    def answer_text(self) -> str | None:
        """What a reward compares with: a row may have a worked completion and also a short `answer`."""
        if isinstance(short := _Columns(self.row).take(("answer",))[1], str | int | float):
            return short if isinstance(short, str) else json.dumps(short)
        if not isinstance(self.answer, list):
            return self.answer
        return self.written_calls if "tool_calls" in self.answer[-1] else self.answer[-1]["content"]


def renamed(row: Row, columns: Mapping[Any, str], ignored: Collection[str]) -> Row:
    """The row with the user's `columns` under the names that are read, and without the `ignored` fields."""
    if not columns and not ignored:
        return row
    named = {name: _column(row, name, source) for name, source in columns.items()}
    if "answer" in named:  # it is also learned, in the place of a `response` or the like
        named.setdefault("completion", named["answer"])
    replaced = {*columns.values(), *(rival for name in columns for rival in _RIVALS.get(name, ()))}
    row = {key: value for key, value in row.items() if key not in replaced and key not in ignored} | named
    for key in row.keys() & _CHATS if "completion" in named else ():
        if isinstance(messages := structured(row[key]), list) and messages and is_reply(messages[-1]):
            row[key] = messages[:-1]  # the named answer takes its place
    for key in row.keys() & {*_CHATS, "prompt", "completion", "history"} if ignored else ():
        if isinstance(messages := structured(row[key]) if key in _CHATS else row[key], list):
            row[key] = [
                {k: v for k, v in each.items() if k not in ignored} if isinstance(each, dict) else each
                for each in messages
            ]
    return row


def example(row: Row) -> Example:
    """A prompt, with its answer if the row has one. Raises ValueError with what is wrong."""
    columns = _Columns(row)
    if media := next((key for key in MEDIA if row.get(key)), None):
        raise ValueError(f"it has `{media}`, and the recipes take only text (see ignore_fields)")
    key, given = columns.take(_PROMPTS)
    if key is None:
        raise ValueError(
            "it needs `prompt` or `messages` (or `conversations`, `instruction` or `question`), and has "
            f"{describe_keys(row)}; name the one to read with `columns`"
        )
    prompt: str | Messages
    if key in _CHATS or (key == "prompt" and not isinstance(given, str)) or _is_chat(given):
        prompt = read_messages(given, key)
    elif key == "prompt":
        prompt = given
    else:
        parts = [(key, given), *(columns.take((name,)) for name in _DETAILS if name != key)]
        asked = "\n\n".join(filter(None, (_text(*part) for part in parts)))
        name, choices = columns.take(_CHOICES)
        if choices and not all(
            str(each) in asked for each in (choices if isinstance(choices, list) else [choices])
        ):
            raise ValueError(f"its `{name}` would be left out of the question (see ignore_fields)")
        for name in _QUESTIONS:
            other = columns.take((name,))[1]
            if isinstance(other, str) and other.strip() not in asked:
                raise ValueError(
                    f"its `{name}` would be left out beside its `{key}` (see columns and ignore_fields)"
                )
        if not asked:
            raise ValueError(f"its `{key}` is empty")
        prompt = [_turn("user", asked)]

    tools_key, listed = columns.take(_TOOLS)
    tools = read_tools(listed, str(tools_key), wrap=tools_key != "tools" or key not in ("messages", "prompt"))
    system, history = _text(*columns.take(_SYSTEMS)), _history(columns.take(("history",))[1])
    if system or history or tools:
        prompt = _in_context([_turn("user", prompt)] if isinstance(prompt, str) else prompt, system, history)

    answer: str | Messages | None
    if key in _CHATS and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        prompt, answer = prompt[:-1], prompt[-1:]
    else:
        names = _COMPLETIONS if key in ("prompt", *_CHATS) else _REPLIES
        prompt, answer = _answered(prompt, *columns.take(names))
    if "answer" in row and row["answer"] == row.get("completion"):
        columns.take(("answer",))
    for messages in (prompt, answer):
        if tools and isinstance(messages, list):
            drop_foreign_arguments(messages, tools)
    options = structured(columns.take(("chat_template_kwargs",))[1]) or {}
    if not isinstance(options, dict):
        raise ValueError("`chat_template_kwargs` must be an object")
    return Example(prompt, answer, row, key != "prompt", tools, options, columns.unread())


def with_answer(row: Row) -> Example:
    """An example to learn from. A chat may trail off after the assistant's last turn."""
    found = example(row)
    if found.answer is None:
        found = _up_to_last_reply(found)
    _refuse_unheeded(found)
    replies = found.answer if isinstance(found.answer, list) else [_turn("assistant", "")]
    earlier = found.prompt if found.every_reply and isinstance(found.prompt, list) else []
    if not any(map(is_learned, earlier + replies)):
        raise ValueError("every reply in it has weight 0, so it teaches nothing; remove the row")
    return found


def is_document(row: Row, named: Collection[str]) -> bool:
    """Whether evaluate takes the row for plain text. `named` are the user's `columns`."""
    is_asked = row.keys() & {"prompt", "messages"} or "question" in named
    return isinstance(row.get("text"), str) and not is_asked


def document(row: Row, key: str = "text") -> str:
    if not isinstance(text := row.get(key), str):
        raise ValueError(f"it needs text in `{key}` (see text_field), and has {describe_keys(row)}")
    return text


def describe_keys(row: Row) -> str:
    return (
        ", ".join(f"`{key}`" if value is not None else f"a null `{key}`" for key, value in row.items())
        or "no keys"
    )


class _Columns:
    """A row's columns, also under a spreadsheet's spelling such as `Question`. Notes which were read."""

    def __init__(self, row: Row) -> None:
        self._row = {key: value for key, value in row.items() if value is not None}
        self._read: set[str] = set()

    def take(self, names: tuple[str, ...]) -> tuple[str | None, Any]:
        """The first of these names that the row has, and its value."""
        keys = {name: name for name in names if name in self._row}
        keys = keys or {_plain(key): key for key in self._row}
        for name in names:
            if name in keys:
                self._read.add(keys[name])
                return name, self._row[keys[name]]
        return None, None

    def unread(self) -> tuple[str, ...]:
        return tuple(key for key in self._row if key not in self._read)


def _plain(key: str) -> str:
    return key.strip().lower().replace(" ", "_")


def _column(row: Row, name: str, source: str) -> Any:
    """A dotted name reaches into an object."""
    value: Any = row
    for key in [source] if source in row else source.split("."):
        if not isinstance(value := structured(value), dict) or value.get(key) is None:
            if name in ("system", "history", "tools", "input"):  # which only some rows need to have
                return None
            raise ValueError(f"`columns` takes {name} from `{source}`, and the row has {describe_keys(row)}")
        value = value[key]
    return value


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and bool(value[0].keys() & {"role", "from", "content"})
    )


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text" and isinstance(value.get("text"), str)


def _text(key: str | None, value: Any) -> str:
    if value is None or value != value or value == []:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, list | dict):
        raise ValueError(f"`{key}` must be text, not {json.dumps(value)[:40]} (see ignore_fields)")
    return value if isinstance(value, str) else json.dumps(value)


def _history(value: Any) -> Messages:
    """Earlier turns: messages, or Alpaca's pairs of a question and its answer."""
    if not (turns := structured(value)):
        return []
    if _is_chat(turns):
        return read_messages(turns, "history")
    if not isinstance(turns, list) or not all(
        isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in turns
    ):
        raise ValueError("`history` must list messages, or [question, answer] pairs (see ignore_fields)")
    return [turn for asked, said in turns for turn in (_turn("user", asked), _turn("assistant", said))]


def _in_context(messages: Messages, system: str, history: Messages) -> Messages:
    own = messages[:1] if messages[0]["role"] == "system" else []
    if system and own and own[0]["content"].strip() not in ("", system.strip()):
        raise ValueError("it has a `system` column and also a different system message (see ignore_fields)")
    return ([_turn("system", system)] if system else own) + history + messages[len(own) :]


def _answered(
    prompt: str | Messages, key: str | None, value: Any
) -> tuple[str | Messages, str | Messages | None]:
    """The prompt and its answer. An answer in messages makes a chat of a plain prompt."""
    if key is None:
        return prompt, None
    if value != value:
        raise ValueError(f"`{key}` is NaN, which stands for an empty cell")
    if isinstance(value, list) and value and all(map(_is_text_part, value)):
        value = "".join(part["text"] for part in value)
    value = [value] if is_reply(value) else value
    if not _is_chat(value) or (isinstance(prompt, str) and not is_reply(value[-1])):
        return prompt, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    prompt, answer = [_turn("user", prompt)] if isinstance(prompt, str) else prompt, read_messages(value, key)
    if answer[-1]["role"] != "assistant":
        raise ValueError(f"`{key}` must end with a message from the assistant")
    if prompt[-1]["role"] != "user" or answer[0]["role"] not in ("system", "user"):
        return prompt, answer
    # Preference data sets repeat the prompt in `chosen`.
    for repeated in range(len(answer) - 1, 0, -1):
        if prompt[-repeated:] == answer[:repeated]:
            return prompt, answer[repeated:]
    raise ValueError(f"its `{key}` is a chat of its own, and no answer; name it as `messages` in `columns`")


def _up_to_last_reply(found: Example) -> Example:
    if found.row.get("chosen") is not None:
        raise ValueError(
            "it holds a preference; to learn its better answer, set `columns: {completion: chosen}`"
        )
    if isinstance(found.prompt, str) or not any(_plain(key) in _CHATS for key in found.row):
        raise ValueError(
            f"it needs a `completion`, and has {describe_keys(found.row)}; name one with `columns`"
        )
    turns = [at for at, message in enumerate(found.prompt) if message["role"] == "assistant"]
    if not turns:
        raise ValueError("it needs a message whose role is `assistant`")
    return dataclasses.replace(found, prompt=found.prompt[: turns[-1]], answer=[found.prompt[turns[-1]]])


def _refuse_unheeded(found: Example) -> None:
    """Columns that say what to learn, and that a supervised loss would pass over."""
    for key in found.unread:
        name, value = _plain(key), found.row[key]
        if name in _WEIGHTS and flag(value) != 1:
            why = f"its `{key}` is {json.dumps(value)[:20]}, and rows cannot be weighted"
        elif name in ("label", "kto_tag") and str(value).lower() == "false":
            why = f"its `{key}` is false, which marks an answer not to learn"
        elif name in _CALLS and structured(value):
            why = f"its `{key}` is outside any message, and would be left out"
        elif name in ("instruction", *_DETAILS, *REASONING) and _is_left_out(value, found):
            why = f"its `{key}` would be left out"
        else:
            continue
        raise ValueError(f"{why} (see columns and ignore_fields)")


def _is_left_out(value: Any, found: Example) -> bool:
    turns = [
        part if isinstance(part, list) else [_turn("", part or "")] for part in (found.prompt, found.answer)
    ]
    texts = (str(turn.get(key, "")) for part in turns for turn in part for key in ("content", *REASONING))
    return isinstance(value, str) and not any(value.strip() in text for text in texts)
