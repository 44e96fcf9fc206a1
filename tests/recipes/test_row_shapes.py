"""Every field that changes what is learned is honoured, or its row is refused."""

import json
from importlib import resources

import pytest

from campaign_recipes.data import examples
from campaign_recipes.data.encoding import Encoder
from campaign_recipes.data.template import PLAIN_TEMPLATE
from campaign_recipes.model.source import byte_tokenizer
from tests.recipes.test_encoding import CHATML, learned

pytestmark = pytest.mark.torch


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def said(who, value, **more):
    return {"from": who, "value": value, **more}


def encoded(row, template=PLAIN_TEMPLATE, on_drop=None):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    encoder = Encoder(tokenizer, on_drop)
    return encoder.supervised(encoder.check(examples.with_answer(row), answered=True))


def trl_template(name):
    pytest.importorskip("trl")
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


CHAT = [
    turn("system", "Be brief."),
    turn("user", "Hi"),
    turn("assistant", "Yes?"),
    turn("user", "Add\n\n2 2"),
    turn("assistant", "4"),
]
SCHEMA = {
    "name": "set_heat",
    "description": "Heats a room",
    "parameters": {"type": "object", "properties": {"degrees": {"type": "integer", "description": "C"}}},
}
CALL = {"name": "set_heat", "arguments": {"degrees": 21}}
CALL_AS_TEXT = CALL | {"arguments": '{"degrees":21}'}
TOOLS = [{"type": "function", "function": SCHEMA}]
TOOL_CHAT = [
    turn("user", "Warm it"),
    turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}]),
    turn("tool", '{"ok": true}'),
    turn("assistant", "Done."),
]
CONTEXT = {"system": "Be brief.", "history": [["Hi", "Yes?"]]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": json.dumps(CHAT)},
        {"messages": repr(CHAT).replace("}, {", "}\n {")},
        {"messages": [each | {"tool_calls": None, "name": None, "weight": None} for each in CHAT]},
        {"messages": [turn(each["role"], [{"type": "text", "text": each["content"]}]) for each in CHAT]},
        {"system": "Be brief.", "messages": CHAT[1:]},
        {"system": "Be brief.", "messages": CHAT},
        {
            "conversations": [
                said(who, each["content"])
                for who, each in zip(["system", "human", "gpt", "human", "gpt"], CHAT, strict=True)
            ]
        },
        CONTEXT | {"instruction": "Add", "input": "2 2", "output": "4"},
        CONTEXT | {"instruction": "Add\n\n2 2", "input": float("nan"), "output": 4},
        CONTEXT | {"instruction": "Add", "context": "2 2", "response": "4"},
        {"System Prompt": "Be brief.", "history": CHAT[1:3], "Question": "Add\n\n2 2", "Answer": "4"},
        CONTEXT | {"problem": "Add\n\n2 2", "solution": "4", "answer": "four"},
        {"system_message": "Be brief.", "messages": CHAT[1:]},
    ],
)
def test_a_chat_is_the_same_in_every_shape(row):
    assert encoded(row) == encoded({"messages": CHAT})


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": TOOLS,
            "messages": [
                TOOL_CHAT[0],
                turn(
                    "assistant", None, tool_calls=[{"id": "c", "type": "function", "function": CALL_AS_TEXT}]
                ),
                turn("tool", {"ok": True}, tool_call_id="c"),
                TOOL_CHAT[3],
            ],
        },
        {
            "tools": [{"type": "function", "function": SCHEMA | {"strict": None}}],
            "messages": [
                TOOL_CHAT[0],
                turn("assistant", None, tool_calls=[CALL | {"arguments": {"degrees": 21, "side": None}}]),
                *TOOL_CHAT[2:],
            ],
        },
        {
            "functions": [SCHEMA],
            "messages": [
                TOOL_CHAT[0],
                {"role": "assistant", "function_call": CALL_AS_TEXT},
                turn("function", '{"ok": true}', name="set_heat"),
                TOOL_CHAT[3],
            ],
        },
        {
            "tools": json.dumps([SCHEMA]),
            "conversations": [
                said("human", "Warm it"),
                said("function_call", json.dumps(CALL)),
                said("observation", '{"ok": true}'),
                said("gpt", "Done."),
            ],
        },
    ],
)
def test_a_tool_call_is_the_same_in_every_shape(row):
    assert encoded(row) == encoded({"tools": TOOLS, "messages": TOOL_CHAT})
    assert learned(row, PLAIN_TEMPLATE) == [
        f"<tool_call>{json.dumps(CALL)}</tool_call><|end|>",
        "Done.<|end|>",
    ]


@pytest.mark.parametrize("join", ["~", "+"])
def test_a_template_that_pastes_arguments_gets_json(join):
    calls = (
        "{% for c in m.tool_calls or [] %}{{ c.function.name " + join + " c.function.arguments }}{% endfor %}"
    )
    template = CHATML.replace("<|end|>", calls + "<|end|>")
    assert learned({"messages": TOOL_CHAT}, template)[0] == 'set_heat{"degrees": 21}<|end|>'


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": "0"}, {"train": False}, {"masked": True}])
def test_a_reply_without_weight_is_context(mark):
    row = {"messages": [*CHAT[:2], CHAT[2] | mark, CHAT[3], CHAT[4] | {"weight": 1}]}
    assert learned(row) == ["4<|end|>"]
    assert encoded(row).tokens == encoded({"messages": CHAT}).tokens


def test_a_system_prompt_beside_a_plain_prompt_makes_a_chat():
    row = {"system": "Be brief.", "prompt": "Hi", "completion": "Yes?"}
    assert encoded(row) == encoded({"messages": CHAT[:3]})


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": TOOL_CHAT}, "drops the `tool_calls` of message 2"),
        ({"messages": CHAT, "tools": TOOLS}, "drops the row's `tools`"),
        ({"messages": [CHAT[1], CHAT[2] | {"reasoning_content": "hm"}]}, "drops the `reasoning_content`"),
        ({"messages": [CHAT[1] | {"name": "Ann"}, CHAT[2]]}, "drops the `name` of message 1"),
        ({"messages": [CHAT[1], CHAT[2] | {"weight": 0.5}]}, "only 0 and 1"),
        ({"messages": [CHAT[1], CHAT[2] | {"weight": 0}]}, "teaches nothing"),
        ({"messages": [CHAT[1] | {"train": True}, CHAT[2]]}, "only the assistant's"),
        ({"conversations": [said("human", "a"), said("GPT-4", "b")]}, "is from `GPT-4`"),
        ({"messages": CHAT, "weight": 0}, "rows cannot be weighted"),
        ({"messages": CHAT, "label": False}, "an answer not to learn"),
        ({"messages": CHAT[:4], "chosen": CHAT[4], "rejected": CHAT[2]}, "preference"),
        ({"messages": CHAT, "images": ["a.png"]}, "only text"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": {}}]), CHAT[2]]}, "only text"),
        ({"messages": CHAT, "system": "Be long."}, "different system message"),
        ({"prompt": "Sum it up", "context": "A text", "completion": "a"}, "`context` would be left out"),
        ({"question": "a", "reasoning": "since", "answer": "b"}, "`reasoning` would be left out"),
        ({"question": "Which?", "choices": ["x", "y"], "answer": 1}, "`choices` would be left out"),
        ({"question": "a", "answer": float("nan")}, "empty cell"),
        ({"instruction": "Solve", "question": "2+2", "output": "4"}, "`question` would be left out"),
        ({"Instruction": "Add", "input": "2 2", "output": "4"}, "`instruction` would be left out"),
        ({"messages": CHAT, "loss_mask": [0, 0, 0, 0, 1]}, "rows cannot be weighted"),
        ({"prompt": CHAT[:2], "completion": "", "tool_calls": [CALL]}, "outside any message"),
        ({"prompt": "Other", "completion": CHAT}, "a chat of its own"),
        ({"messages": [CHAT[1], turn("assistant", "", function_calls="f()")]}, "drops the `function_calls`"),
        ({"messages": CHAT, "chat_template_kwargs": {"xml_tools": ["f"]}}, "drops the `xml_tools`"),
        ({"messages": [turn("tool", [{"type": "image_url"}]), CHAT[2]]}, "only text"),
        ({"title": "a", "body": "b"}, "has `title`, `body`; name the one to read with `columns`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(row, reason):
    with pytest.raises(ValueError, match=reason):
        encoded(row, CHATML)


@pytest.mark.parametrize(
    ("loop", "reason"),
    [("messages if m.role != 'system'", "system's text of message 1"), ("messages[-2:]", "of message 1")],
)
def test_a_dropped_turn_is_noticed_though_its_text_is_elsewhere(loop, reason):
    row = {"messages": [turn(each["role"], "yes") for each in CHAT]}
    with pytest.raises(ValueError, match=reason):
        encoded(row, CHATML.replace("in messages", f"in {loop}"))


def test_a_template_gets_the_fields_that_only_it_knows():
    template = "{{ rules }}" + CHATML.replace("<|end|>", "{{ m.get('function_calls', '') }}<|end|>")
    row = {"messages": [CHAT[1], turn("assistant", "", function_calls="f()")]}
    options = {"rules": "Be brief.", "xml_tools": [], "enable_thinking": True}
    assert encoded(row | {"chat_template_kwargs": options}, template).targets == len("f()") + 1


def test_records_that_a_tool_returns_are_kept_whole():
    def result(content):
        return examples.example({"messages": [turn("tool", content)]}).prompt[0]["content"]

    for records in ([{"text": "Hi", "likes": 3}], [{"type": "cafe", "name": "Flore"}]):
        assert result(records) == json.dumps(records)
    assert result([{"type": "text", "text": "a"}, {"text": "b"}]) == "ab"


def test_dropping_can_be_allowed():
    dropped = []
    assert encoded({"messages": CHAT, "tools": TOOLS}, CHATML, dropped.append) == encoded(
        {"messages": CHAT}, CHATML
    )
    assert dropped == ["the row's `tools`"]


def test_earlier_reasoning_may_be_dropped_only_from_context():
    thinking = CHAT[2] | {"content": "<think>hm</think>Yes?"}
    with pytest.raises(ValueError, match="drops the reasoning of message 3"):
        encoded({"messages": [*CHAT[:2], thinking, *CHAT[3:]]}, trl_template("qwen3"))
    assert encoded(
        {"messages": [*CHAT[:2], thinking | {"weight": 0}, *CHAT[3:]]}, trl_template("qwen3")
    ).targets


def test_columns_are_named_and_fields_ignored():
    row = {"prompt": "Hi", "completion": "old", "meta": {"best": "Yes?"}, "weight": 3}
    named = examples.renamed(row, {"question": "prompt", "answer": "meta.best"}, ["weight"])
    assert encoded(named) == encoded({"messages": CHAT[1:3]})
    row = {"messages": [CHAT[1] | {"name": "Ann"}, CHAT[2]]}
    assert examples.renamed(row, {}, ["name"]) == {"messages": CHAT[1:3]}
    with pytest.raises(ValueError, match="takes question from `Title`, and the row has `messages`"):
        examples.renamed(row, {"question": "Title"}, [])


@pytest.mark.parametrize("prompt", ["Hi", CHAT[1:2]])
@pytest.mark.parametrize("chosen", [CHAT[1:3], CHAT[2:3], CHAT[2], said("gpt", "Yes?")])
def test_the_better_answer_of_a_preference_is_learned_as_a_reply(prompt, chosen):
    row = examples.renamed({"prompt": prompt, "chosen": chosen}, {"completion": "chosen"}, [])
    assert encoded(row) == encoded({"messages": CHAT[1:3]})


def test_a_named_column_beats_the_usual_ones():
    row = {"Title": "Hi", "best": "Yes?", "response": "No.", "text": "Hi No."}
    columns = {"question": "Title", "answer": "best"}
    named = examples.renamed(row, columns, [])
    assert encoded(named) == encoded({"messages": CHAT[1:3]})
    assert examples.example(named).unread == ("response", "text")
    assert not examples.is_document(named, columns)
    chat = {"messages": [CHAT[1], turn("assistant", "No.")], "best": "Yes?"}
    assert encoded(examples.renamed(chat, {"completion": "best"}, [])) == encoded(named)
    with pytest.raises(ValueError, match="a null `best`"):
        examples.renamed(row | {"best": None}, columns, [])


def test_a_reward_gets_the_short_answer_in_any_spelling():
    assert examples.example({"Problem": "2+2", "Solution": "It is 4.", "Answer": 4}).answer_text == "4"


@pytest.mark.parametrize(
    ("template", "expected"), [(PLAIN_TEMPLATE, f"<tool_call>{json.dumps(CALL)}</tool_call>"), (CHATML, None)]
)
def test_a_reward_does_not_take_a_call_for_an_empty_answer(template, expected):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    example = examples.example({"messages": TOOL_CHAT[:2]})
    assert Encoder(tokenizer).with_written_calls(example).answer_text == expected


@pytest.mark.trainers
@pytest.mark.parametrize(
    "name", ["qwen2_5_training", "qwen3_training", "llama3_1_training", "gptoss_training"]
)
def test_tokens_and_mask_equal_trls(name, tmp_path):
    template, row = trl_template(name), {"tools": json.dumps(TOOLS), "messages": TOOL_CHAT + CHAT[3:]}
    import datasets
    import trl
    from transformers import AutoConfig, AutoModelForCausalLM

    from campaign_recipes.model.source import TINY

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY, vocab_size=len(tokenizer)))
    config = trl.SFTConfig(
        tmp_path, assistant_only_loss=True, max_length=None, use_cpu=True, bf16=False, report_to=[]
    )
    data = datasets.Dataset.from_list([row], on_mixed_types="use_json")
    (theirs,) = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer).train_dataset
    ours = encoded(row, template)
    assert ours.tokens == theirs["input_ids"]
    assert ours.scored == [label != -100 for label in theirs["labels"]]

    untaught = encoded(
        row | {"messages": [TOOL_CHAT[0], TOOL_CHAT[1] | {"weight": 0}, *row["messages"][2:]]}, template
    )
    taught = tokenizer.decode(
        [token for token, on in zip(untaught.tokens, untaught.scored, strict=True) if on]
    )
    assert "Done." in taught
    assert "set_heat" not in taught
