"""Messages and tools in OpenAI's, ShareGPT's and other spellings, as chat templates take them."""

import ast
import contextlib
import json
import unicodedata
from typing import Any

Message = dict[str, Any]
Messages = list[Message]

REASONING = ("reasoning_content", "reasoning", "thinking")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")

_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
# The keys by which trainers say whether a message is learned, each with the value that means yes.
_LEARNED = {
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss_mask", "loss", "train", "training"), 1),
    "masked": 0,
}
_PARTLY_LEARNED = ("train_detail", "training_detail")


def read_messages(value: Any, key: str) -> Messages:
    """Each has a `role` and text as its `content`, and `weight: 0` if it must not be learned."""
    value = structured(value)
    if not isinstance(value, list) or not value:
        raise ValueError(f"`{key}` must be a list of messages, not {json.dumps(value)[:40]}")
    messages: Messages = []
    for number, given in enumerate(value, 1):
        try:
            messages.append(_message(given))
        except ValueError as error:
            raise ValueError(f"message {number} of `{key}` {error}") from None
    return messages


def read_tools(value: Any, key: str, *, wrap: bool) -> list[Any] | None:
    """With `wrap`, a function's bare schema is put into OpenAI's form."""
    tools = structured(value)
    if not tools:
        return None
    tools = [structured(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"`{key}` must list JSON schemas, not {json.dumps(value)[:40]} (see ignore_fields)")
    tools = _without_nulls(tools)
    return [{"type": "function", "function": t} if wrap and "function" not in t else t for t in tools]


def drop_foreign_arguments(messages: Messages, tools: list[Any]) -> None:
    """Rows that have been through a table give each call the arguments of all tools, as nulls."""
    declared = {}
    for tool in tools:
        schema = tool.get("function", tool)
        if isinstance(schema, dict) and isinstance(parameters := schema.get("parameters", {}), dict):
            declared[str(schema.get("name"))] = parameters.get("properties", {})
    for function in (call["function"] for each in messages for call in each.get("tool_calls", ())):
        own, given = declared.get(function["name"]), function["arguments"]
        if isinstance(own, dict) and isinstance(given, dict):
            function["arguments"] = {
                key: value for key, value in given.items() if value is not None or key in own
            }


def is_learned(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def is_reply(given: Any) -> bool:
    """Whether a value that has not been read yet is a message from the assistant."""
    typed = given.get("role") or given.get("from") if isinstance(given, dict) else None
    has_body = isinstance(typed, str) and given.keys() & {"content", "value", "tool_calls", "function_call"}
    return bool(has_body) and _role(str(typed)) in ("assistant", "function_call")


def structured(value: Any) -> Any:
    """A list or object that was saved as text: as JSON, or as Python and NumPy print it. Else `value`."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(value.strip().replace("}\n {", "}, {"))))
    return value


def flag(value: Any) -> int | None:
    """0 or 1, if the value is a spelling of either."""
    spelled = str(value).strip().lower()
    return {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}.get(spelled)


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise ValueError("needs a `role` and a `content`")
    # A table gives every message every key, and templates ask whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    is_sharegpt = "role" not in message and "from" in message
    if is_sharegpt:
        message |= {"role": message.pop("from"), "content": message.pop("value", message.get("content"))}
    if not isinstance(typed := message.get("role"), str):
        raise ValueError("needs a `role` and a `content`, or `from` and `value`")
    message["role"] = _role(typed)
    if is_sharegpt and message["role"] not in _ROLES.values():
        raise ValueError(f"is from `{typed}`, and not from `system`, `human`, `gpt` or `tool`")
    if unusable := next((key for key in (*MEDIA, *_PARTLY_LEARNED) if message.get(key)), None):
        raise ValueError(f"has `{unusable}`, which the recipes cannot honour (see ignore_fields)")

    calls = _listed(message.pop("tool_calls", None)) + _listed(message.pop("function_call", None))
    if message["role"] == "function_call":
        message["role"], calls = "assistant", _listed(message.pop("content", None))
    content = message.get("content")
    if refusal := message.pop("refusal", None):
        content = content or refusal
    is_part = _is_part_of_result if message["role"] == "tool" else _is_part
    if isinstance(content, list) and content and all(map(is_part, content)):
        content = _join_parts(content, message, calls)
    elif message["role"] == "tool" and isinstance(content, dict | list | int | float):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str) and content != [] and not (content is None and calls):
        raise ValueError("needs text as its `content`")
    message["content"] = content or ""
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    _settle_weight(message)
    return message


def _role(typed: str) -> str:
    """A reply from `Assistant` must not silently go untaught. Other roles are the template's business."""
    return _ROLES.get(unicodedata.normalize("NFKC", typed).strip(" .:").lower(), typed)


def _without_nulls(schema: Any) -> Any:
    """A table fills in the keys of other rows with nulls. In a schema only a value can be null."""
    if isinstance(schema, list):
        return list(map(_without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("default", "const") else _without_nulls(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and ("type" in part or "text" in part)


def _is_part_of_result(part: Any) -> bool:
    """A tool may also return a list of records, which happen to have a `text` or a `type`."""
    if not _is_part(part):
        return False
    kind, keys = str(part.get("type")), {key for key, value in part.items() if value is not None}
    return keys == {"text"} or bool(set(kind.split("_")) & {"text", *MEDIA})


def _join_parts(parts: list[dict[str, Any]], message: Message, calls: list[Any]) -> str:
    """The text of a content that comes in typed parts. Reasoning goes to `message`, and calls to `calls`."""
    texts = []
    for part in parts:
        kind = part.get("type") or "text"
        body = next(
            (part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None), None
        )
        if body is not None and kind in REASONING:
            message["reasoning_content"] = message.get("reasoning_content", "") + str(body)
        elif body is not None and kind == "tool_call":
            calls += _listed(body)
        elif body is not None and (kind in ("text", "refusal") or part.get("text") is not None):
            texts.append(str(body))
        else:
            raise ValueError(f"has a part of type `{kind}`, and the recipes take only text")
    return "".join(texts)


def _listed(value: Any) -> list[Any]:
    value = structured(value)
    return list(value) if isinstance(value, list) else [value] if value else []


def _call(given: Any) -> dict[str, Any]:
    call = structured(given)
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call} | ({"id": call["id"]} if call.get("id") else {})
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"has a tool call without a function's `name`: {json.dumps(given)[:60]}")
    # OpenAI keeps the arguments as JSON text, which a template would quote a second time.
    named = (function[key] for key in ("arguments", "parameters", "args", "input") if function.get(key))
    return {**call, "function": {"name": function["name"], "arguments": structured(next(named, {}))}}


def _settle_weight(message: Message) -> None:
    for key in [key for key in _LEARNED if key in message]:
        value = message.pop(key)
        if flag(value) is None:
            raise ValueError(f"has `{key}` {json.dumps(value)}, and only 0 and 1 can be honoured")
        if flag(value) != _LEARNED[key]:
            message["weight"] = 0
        elif message["role"] != "assistant":
            raise ValueError(
                f"asks with `{key}` to be learned, and only the assistant's replies are (see ignore_fields)"
            )
