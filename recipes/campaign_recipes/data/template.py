"""A tokenizer's chat template: what it renders, where each reply lies, and what it would drop."""

import functools
import itertools
import json
import logging
import re
from datetime import datetime
from typing import Any

from campaign_recipes.data.examples import Example
from campaign_recipes.data.messages import REASONING, Message, Messages

log = logging.getLogger(__name__)

Span = tuple[int, int]
Masked = tuple[list[int], list[bool]]

# For tokenizers that have no template. It is saved with the model, so later stages prompt it the same way.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% if tools %}tools:\n"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}{% endif %}"
    "{% for message in messages %}{{ message.role }}"
    "{{ ' ' ~ message.name if message.name and message.role in ('user', 'system') else '' }}:\n"
    "{% set thought = message.reasoning_content or message.reasoning or message.thinking %}"
    "{{ '<think>' ~ thought ~ '</think>' if thought else '' }}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{{ '\n' }}{% endif %}"
)

_MARKER = "\ue000"
_MARK_REPLIES = "set a chat_template that marks the replies with {% generation %}"
_SHAPES_KEPT = 4096
_CLOCK = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
# Where some models' own formats keep a message's tools and calls. Only their templates read these keys.
_TOOL_KEYS = ("tools", "functions", "function_calls", "tool_call", "toolCalls", "tool_plan", "tool_responses")


class ChatTemplate:
    """Methods raise ValueError for a chat that the template cannot take."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._dropped: dict[str, str | None] = {}  # by the shape of a chat
        self.now = datetime.now()  # for templates that write the date, such as Llama 3.2's

    def render(self, messages: Messages, example: Example, *, open_turn: bool = False) -> str:
        return str(self._apply(messages, example, tokenize=False, add_generation_prompt=open_turn))

    def encode(self, messages: Messages, learned: list[int], example: Example) -> Masked:
        """The chat's tokens, and which of them belong to the messages at the indices `learned`."""
        # Only the template knows which parts of a tool's use the model writes.
        uses_tools = example.tools or any("tool_calls" in message for message in messages)
        if uses_tools and (marked := self._marked(messages, learned, example)):
            return marked
        text = self.render(messages, example)
        spans = [self._reply_span(text, messages, at, example) for at in learned]
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], [
            any(start < stop and begin < end for begin, stop in spans)
            for start, end in _gapless(encoded["offset_mapping"])
        ]

    def dropped(self, messages: Messages, learned: list[int], example: Example) -> str | None:
        """What of this chat the template leaves out. None if nothing.

        A template may escape or trim a text, so it is asked with a marker in the place of each. Chats of
        one shape then share an answer.
        """
        if unread := self._unread(messages, example):
            return unread
        probe = _Probe(messages, learned, example)
        shape = json.dumps([probe.messages, learned, bool(example.tools), example.template_options])
        if shape not in self._dropped:
            if len(self._dropped) >= _SHAPES_KEPT:
                self._dropped.clear()
            self._dropped[shape] = self._first_dropped(probe, learned)
        return self._dropped[shape]

    def _unread(self, messages: Messages, example: Example) -> str | None:
        """A field whose form only a template knows, and which this one never names."""
        source = self._source(example)
        for key, value in example.template_options.items():
            if value and isinstance(value, str | list | dict) and key not in source:
                return f"the `{key}` of `chat_template_kwargs`"
        for (at, message), key in itertools.product(enumerate(messages), _TOOL_KEYS):
            if message.get(key) and not re.search(rf"""[.'"]{key}\b(?!:)""", source):
                return f"the `{key}` of message {at + 1}"
        return None

    def _marked(self, messages: Messages, learned: list[int], example: Example) -> Masked | None:
        """The tokens and their loss mask, if the template marks each reply with `{% generation %}`."""
        if "endgeneration" not in self._source(example):
            return None
        encoded = self._apply(messages, example, return_dict=True, return_assistant_tokens_mask=True)
        tokens, mask = encoded["input_ids"], [bool(bit) for bit in encoded["assistant_masks"]]
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if replies == learned:
            return (tokens, mask) if any(mask) else None
        runs = [(bit, len(list(run))) for bit, run in itertools.groupby(mask)]
        if sum(bit for bit, _ in runs) != len(replies):
            return None
        turns = iter(replies)
        return tokens, [each for bit, length in runs for each in [bit and next(turns) in learned] * length]

    def _reply_span(self, text: str, messages: Messages, at: int, example: Example) -> Span:
        """Where in `text` a reply lies, with the token that ends its turn."""
        if at:
            before = self.render(messages[:at], example, open_turn=True)
            through = self.render(messages[: at + 1], example).rstrip()
            through = through.removesuffix(self._opening_after_every_chat).rstrip()
            if text.startswith(before) and text.startswith(through):
                return len(before), len(through)

        # Some templates render a turn differently once another follows. A marker shows where it went.
        reply = {key: value for key, value in messages[at].items() if key not in (*REASONING, "tool_calls")}
        marked = [*messages[:at], reply | {"content": _MARKER}, *messages[at + 1 :]]
        head, found, tail = self.render(marked, example).rpartition(_MARKER)
        if not found or not text.endswith(tail):
            raise ValueError(f"the chat template does not show where message {at + 1} lies; {_MARK_REPLIES}")
        begin = next(
            (index for index, (a, b) in enumerate(zip(head, text, strict=False)) if a != b), len(head)
        )
        closer = self._closer(tail)
        return begin, len(text) - len(tail) + tail.index(closer) + len(closer)

    def _closer(self, tail: str) -> str:
        """The special token with which the text after a reply starts, if any."""
        tokens: list[str] = list(self._tokenizer.get_added_vocab())
        return max((token for token in tokens if tail.lstrip().startswith(token)), key=len, default="")

    def _first_dropped(self, probe: "_Probe", learned: list[int]) -> str | None:
        try:
            text = self.render(probe.messages, probe.example)
        except ValueError as error:
            log.debug("The template takes the chat but not its markers, so it cannot be asked: %s", error)
            return None
        for marker, (_, what) in probe.fields.items():
            if marker not in text.lower():
                return what
        if not learned:
            return None
        tokens, mask = self.encode(probe.messages, learned, probe.example)
        whole, taught = (
            self._tokenizer.decode(ids).replace(" ", "")
            for ids in (tokens, [*itertools.compress(tokens, mask)])
        )
        for marker, (at, what) in probe.fields.items():
            if marker in whole and (marker in taught) != (at in learned):
                fate = "not be learned" if at in learned else "be learned as part of a reply"
                raise ValueError(f"with this chat template, {what} would {fate}; {_MARK_REPLIES}")
        return None

    def _apply(self, messages: Messages, example: Example, **options: Any) -> Any:
        if any("tool_calls" in message for message in messages) and self._takes_arguments_as_text:
            messages = [_with_arguments_as_text(message) for message in messages]
        try:
            options = {"chat_template": self._source(example)} | example.template_options | options
            return self._tokenizer.apply_chat_template(messages, tools=example.tools, **options)
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"the chat template refuses it: {error}") from None

    def _source(self, example: Example) -> str:
        """With `now` in the place of the clock. transformers lets no caller replace `strftime_now` itself."""
        source: str = self._tokenizer.get_chat_template(None, example.tools)
        return _CLOCK.sub(lambda call: self.now.strftime(call[1]), source)

    @functools.cached_property
    def _opening_after_every_chat(self) -> str:
        """The start of one more reply, which some templates write unasked, as Llama 3's first did."""
        asked: Messages = [{"role": "user", "content": "a"}]
        try:
            opened = self._tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
            answered = self._tokenizer.apply_chat_template(
                [*asked, {"role": "assistant", "content": _MARKER}], tokenize=False
            )
        except Exception as error:
            log.debug("The template takes no plain question and answer: %r", error)
            return ""
        tail = answered.rpartition(_MARKER)[2].strip()
        opening: str = tail.removeprefix(self._closer(tail)).strip()
        return opening if opening != tail and opened.rstrip().endswith(opening) else ""

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Most templates write a call's arguments as JSON themselves. Some paste them in."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"key": 1}}}
        chat: Messages = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return "{'key': 1}" in self._tokenizer.apply_chat_template(chat, tokenize=False)
        except Exception as error:
            log.debug("The template takes no object as a call's arguments: %r", error)
            return isinstance(error, TypeError)


class _Probe:
    """A chat with a marker for each of its texts. `fields` says of which message and field each one is."""

    def __init__(self, messages: Messages, learned: list[int], example: Example) -> None:
        self.fields: dict[str, tuple[int | None, str]] = {}
        self._calls: list[dict[str, Any]] = []  # those that wait for a result
        self.messages = [self._message(at, each, at in learned) for at, each in enumerate(messages)]
        tools = None
        if example.tools:
            first, name = example.tools[0], {"name": self._mark(None, "the row's `tools`")}
            inner = first.get("function")
            tools = [first | ({"function": inner | name} if isinstance(inner, dict) else name)]
        self.example = Example([], None, {}, tools=tools, template_options=example.template_options)

    def _mark(self, at: int | None, what: str) -> str:
        marker = f"zq{len(self.fields)}qz"
        self.fields[marker] = at, what if at is None else f"{what} of message {at + 1}"
        return marker

    def _message(self, at: int, message: Message, learned: bool) -> Message:
        role, content = message["role"], message["content"]
        made: Message = {"role": role, "content": ""}
        # Reasoning in a turn that is only context is dropped when the model is used, too.
        if role == "assistant" and "</think>" in content:
            thought, _, content = content.rpartition("</think>")
            if learned and thought.replace("<think>", "").strip():
                made["content"] = f"<think>\n{self._mark(at, 'the reasoning')}\n</think>\n\n"
        if content.strip():
            made["content"] += self._mark(at, f"the {role}'s text")
        for key in REASONING if learned else ():
            if str(message.get(key, "")).strip():
                made[key] = self._mark(at, f"the `{key}`")
        if message.get("name") and role in ("user", "system"):
            made["name"] = self._mark(at, "the `name`")
        if "tool_calls" in message:
            self._calls = [self._call(at, number, call) for number, call in enumerate(message["tool_calls"])]
            made["tool_calls"] = list(self._calls)
        if role == "tool" and self._calls:
            call = self._calls.pop(0)
            made |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        return made

    def _call(self, at: int, number: int, call: dict[str, Any]) -> dict[str, Any]:
        function: dict[str, Any] = {"name": self._mark(at, "the `tool_calls`"), "arguments": {}}
        if call["function"]["arguments"]:
            function["arguments"] = {"key": self._mark(at, "the arguments in the `tool_calls`")}
        return {"id": f"{at:05}{number:04}", "type": "function", "function": function}


def _with_arguments_as_text(message: Message) -> Message:
    def call(given: dict[str, Any]) -> dict[str, Any]:
        arguments = given["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return given | {"function": given["function"] | {"arguments": text}}

    return (
        message | {"tool_calls": list(map(call, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


def _gapless(offsets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Some tokenizers trim spaces from offsets, which leaves a token of spaces with no width."""
    return [(start - 1, end) if start == end else (start, end) for start, end in offsets]
