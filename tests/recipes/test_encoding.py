"""Which tokens carry the loss, and what a reward is given."""

import itertools

import pytest
from tokenizers.processors import TemplateProcessing

from campaign.base.errors import BadInput
from campaign_recipes.catalog import EXACT_MATCH
from campaign_recipes.data import examples
from campaign_recipes.data.encoding import Encoder, TokenSequence
from campaign_recipes.data.template import PLAIN_TEMPLATE
from campaign_recipes.model.source import byte_tokenizer
from campaign_recipes.rewards import Reward

pytestmark = pytest.mark.torch

CHATML = (
    "{% for m in messages %}<|pad|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|pad|>assistant\n{% endif %}"
)
# Like the templates of reasoning models, it marks only the last reply.
REWRITING = CHATML.replace(
    "{{ m.content", "{{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.content"
)
CHAT = [
    {"role": role, "content": content}
    for role, content in [
        ("system", "yes"),
        ("user", "yes?"),
        ("assistant", "yes"),
        ("user", "é?"),
        ("assistant", "é"),
    ]
]


def learned(row, template=CHATML):
    """The runs of text that carry the loss."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    sample = Encoder(tokenizer).supervised(examples.with_answer(row))
    runs = itertools.groupby(zip(sample.tokens, sample.scored, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for scored, run in runs if scored]


@pytest.mark.parametrize("template", [CHATML, PLAIN_TEMPLATE])
def test_a_chat_teaches_each_reply_and_its_end(template):
    assert learned({"messages": CHAT}, template) == ["yes<|end|>", "é<|end|>"]
    assert learned({"messages": CHAT[:4]}, template) == ["yes<|end|>"]


@pytest.mark.parametrize("role", ["Assistant", " assistant ", "gpt"])
def test_other_spellings_of_the_assistant_are_taught_too(role):
    chat = [*CHAT[:2], CHAT[2] | {"role": role}, *CHAT[3:]]
    assert learned({"messages": chat}) == ["yes<|end|>", "é<|end|>"]


def test_a_template_that_always_opens_another_reply_does_not_teach_that():
    always = CHATML.replace("if add_generation_prompt", "if true")
    assert learned({"messages": CHAT}, always) == ["yes<|end|>", "é<|end|>"]


def test_a_chat_that_ends_on_a_question_takes_its_answer_from_a_column():
    assert learned({"messages": CHAT[:4], "output": "é"}) == ["yes<|end|>", "é<|end|>"]


def test_a_template_that_rewrites_earlier_turns():
    assert learned({"messages": CHAT}, REWRITING) == ["yes<|end|>", "<think>é<|end|>"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "2+2=", "completion": "4"}, "4<|end|>"),
        ({"prompt": "2+2=", "answer": 4}, "4<|end|>"),
        ({"prompt": "", "completion": "4<|end|>"}, "4<|end|>"),
        ({"prompt": "2+2=", "completion": [{"type": "text", "text": "4"}]}, "4<|end|>"),
        (
            {"prompt": "Who?", "completion": [{"type": "PER", "text": "A"}]},
            '[{"type": "PER", "text": "A"}]<|end|>',
        ),
        ({"prompt": "Say nothing", "completion": ""}, "<|end|>"),
        ({"prompt": CHAT[:4], "completion": CHAT[4:]}, "é<|end|>"),
        ({"prompt": CHAT[:4], "completion": "é"}, "é<|end|>"),
    ],
)
def test_a_prompt_is_never_taught(row, expected):
    assert learned(row) == [expected]


def test_a_prompt_keeps_the_tokenizers_opening_and_stays_open():
    tokenizer = byte_tokenizer()
    marks = [("<|pad|>", tokenizer.pad_token_id), ("<|end|>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|pad|> $A <|end|>", special_tokens=marks
    )
    encoder, example = Encoder(tokenizer), examples.with_answer({"prompt": "a", "completion": "b"})
    assert tokenizer.decode(encoder.prompt(example)) == "<|pad|>a"
    assert tokenizer.decode(encoder.supervised(example).tokens) == "<|pad|>ab<|end|>"


def test_a_row_that_the_template_refuses_is_a_bad_row():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('no system role') }}"
    with pytest.raises(ValueError, match="no system role"):
        Encoder(tokenizer).check(examples.with_answer({"messages": CHAT}), answered=True)


def test_cutting_always_leaves_some_answer():
    for prompt, answer, length in itertools.product(range(1, 9), range(1, 9), range(2, 9)):
        cut = TokenSequence.of([1] * prompt, [2] * answer).cut(length)
        assert len(cut.tokens) == min(length, prompt + answer)
        assert cut.targets == cut.tokens.count(2) > 0


def by_name(completion, weight, row, bonus=0.5):
    return weight * len(completion) + len(row) + bonus


def like_trl(completions, weight, **_):
    return [each * len(completion) for completion, each in zip(completions, weight, strict=True)]


def only_for_sums(completions, **_):
    return [None] * len(completions)


def forgetful(completion):
    return None


def forgetful_like_trl(completions):
    return None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (EXACT_MATCH, 1),
        (f"{__name__}:by_name", 9.5),
        (f"{__name__}:like_trl", 6),
        (f"{__name__}:only_for_sums", 0),
    ],
)
def test_a_reward_gets_what_it_names(name, expected):
    example = examples.example({"prompt": "?", "answer": 42, "weight": 2})
    assert Reward(name)([example], [" 42"]) == [expected]


def test_a_faulty_reward_is_explained():
    example = examples.example({"prompt": "?"})
    with pytest.raises(BadInput, match="No module named 'nowhere'"):
        Reward("nowhere:score")
    with pytest.raises(ValueError, match="needs `answer`"):
        Reward(EXACT_MATCH).check(example)
    with pytest.raises(BadInput, match="returned None"):
        Reward(f"{__name__}:forgetful")([example], ["x"])
    with pytest.raises(BadInput, match="returned None"):
        Reward(f"{__name__}:forgetful_like_trl")([example], ["x"])
