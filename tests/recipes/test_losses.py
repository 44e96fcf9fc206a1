"""The loss in chunks, and of packed rows, is that of transformers on one row at a time."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Gemma2PreTrainedModel

from campaign.base.errors import BadInput
from campaign.train import Runtime
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.layout import Layout
from campaign_recipes.model import build, head, packing, policy
from campaign_recipes.model.policy import Policy
from campaign_recipes.throughput import Throughput

pytestmark = pytest.mark.torch

SIZES = {"vocab_size": 2100, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}


def new_policy(kind="llama", attention=None, **keys):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | keys)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    alone = Runtime(backend=None, rank=0, world_size=1, local_rank=0, device=torch.device("cpu"))
    return Policy(model, Layout(alone, 1, None), torch.float32, None)


def samples():
    chance = random.Random(0)
    return [
        TokenSequence([chance.randrange(2100) for _ in range(n)], [chance.random() < 0.6 for _ in range(n)])
        for n in (9, 2, 17, 5, 12)
    ]


def with_gradients(model, log_probs):
    weights = torch.linspace(-1, 2, len(log_probs))
    return log_probs, torch.autograd.grad((weights * log_probs).sum(), list(model.parameters()))


def one_at_a_time(model, temperature=1.0):
    parts = []
    for sample in samples():
        tokens = torch.tensor(sample.tokens)
        logits = model(tokens[None], use_cache=False).logits[0, :-1] / temperature
        parts.append(logits.log_softmax(1).gather(1, tokens[1:, None])[torch.tensor(sample.scored[1:]), 0])
    return with_gradients(model, torch.cat(parts))


def ours(subject, temperature=1.0):
    parts = [subject.log_probs(batch, temperature) for batch in subject.batches(samples())]
    return with_gradients(subject.model, torch.cat(parts))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("phi", {}),  # its output layer has a bias
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 3.0, "attention": "eager"}),
        ("granite", {"logits_scaling": 4.0}),
        ("mixtral", {"num_local_experts": 3, "output_router_logits": True, "sliding_window": 4}),
        ("llama", {"logit_scale": 4.0}),  # which Llama does not read
    ],
)
def test_chunks_give_the_same_values_and_gradients(monkeypatch, kind, keys):
    monkeypatch.setattr(head, "CPU_CHUNK", 1)
    subject = new_policy(kind, **keys)
    assert subject._head
    torch.testing.assert_close(ours(subject, 0.7), one_at_a_time(subject.model, 0.7), rtol=1e-3, atol=1e-4)


def test_a_model_that_does_something_unknown_to_its_logits_is_not_chunked():
    known = new_policy()
    known.model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.sin()))
    subject = Policy(known.model, known.layout, torch.float32, None)
    assert subject._head is None
    torch.testing.assert_close(ours(subject), one_at_a_time(subject.model), rtol=1e-3, atol=1e-4)


def test_no_tensor_of_the_vocabularys_width_is_kept_for_the_backward_pass():
    subject, kept = new_policy(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.append(each.shape) or each, lambda each: each
    ):
        subject.log_probs(subject.batches(samples())[0])
    assert {shape for shape in kept if 2100 in shape} == {(2100, 16)}


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_packed_rows_have_the_unpacked_loss_with_no_padding_and_no_mask(monkeypatch, kind):
    monkeypatch.setattr(policy, "TOKENS_PER_PASS", 26)
    subject = new_policy(kind)
    expected = one_at_a_time(subject.model)
    subject.pack()
    assert [batch.tokens.shape for batch in subject.batches(samples())] == [(1, 25), (1, 15)]
    attend, masks = torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *given, **named: masks.append(named["attn_mask"]) or attend(*given, **named),
    )
    torch.testing.assert_close(ours(subject), expected, rtol=1e-3, atol=1e-4)
    assert masks == [None] * 10


def test_packing_is_refused_for_a_model_that_carries_state_along_the_row():
    subject = new_policy()
    subject.model.model.embed_tokens.register_forward_hook(lambda _, __, output: output.cumsum(1))
    with pytest.raises(BadInput, match="an example changes the loss of the next"):
        subject.pack()


def test_packing_is_not_refused_for_rounding_that_depends_on_the_place_in_the_row():
    def rounded(_, __, output):
        return output + 1e-2 * torch.arange(output.shape[1])[:, None] * torch.arange(output.shape[2]).cos()

    subject = new_policy()
    subject.model.model.embed_tokens.register_forward_hook(rounded)
    subject.pack()
    assert subject.model.config._attn_implementation == "campaign_packed"


def test_packing_is_refused_where_the_config_shows_that_it_would_be_wrong():
    mistral = AutoConfig.for_model("mistral", sliding_window=64)
    packing.check(mistral, 64)
    with pytest.raises(BadInput, match="sliding_window, 64"):
        packing.check(mistral, 65)
    with pytest.raises(BadInput, match="linear_attention layers"):
        packing.check(AutoConfig.for_model("qwen3_next"), 64)


def test_capped_attention_is_kept_where_transformers_would_drop_the_cap(monkeypatch):
    monkeypatch.setattr(Gemma2PreTrainedModel, "_supports_sdpa", True)  # as in transformers 4
    model = build.skeleton(AutoConfig.for_model("gemma2", **SIZES))
    assert model.config._attn_implementation == "eager"
    with pytest.raises(BadInput, match="gemma2 does not use torch's attention"):
        packing.check(model.config, 64)


def test_mfu_counts_only_the_experts_that_a_token_uses():
    subject = new_policy("mixtral", num_local_experts=4, num_experts_per_tok=2)
    expected, config = Throughput(subject, 1).operations(1, 0, 0), subject.model.config
    config.n_routed_experts, config.num_local_experts = 4, 1  # DeepSeek's name in transformers 4
    assert Throughput(subject, 1).operations(1, 0, 0) == expected
    config.num_experts_per_tok = 4
    assert Throughput(subject, 1).operations(1, 0, 0) - expected == 6 * 2 * 2 * 3 * 16 * 24


def test_the_operations_behind_mfu_are_those_that_torch_counts():
    from torch.utils.flop_counter import FlopCounterMode

    subject, tokens = new_policy(attention="eager"), torch.arange(24)[None]
    with FlopCounterMode(display=False) as counter:
        subject.model(tokens).logits.sum().backward()
    throughput = Throughput(subject, peak_tflops=2)
    assert throughput.operations(24, 24, 24**2) == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert throughput.rates(100, 4e12, 4) == {"tokens_per_second": 25, "mfu": 0.5}
