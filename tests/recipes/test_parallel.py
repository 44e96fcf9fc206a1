"""However the model and the batch are cut, the arithmetic is that of one process."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from campaign.train import setup
from campaign_recipes.layout import Layout
from campaign_recipes.model import build, export, source
from campaign_recipes.model.source import TINY
from tests.recipes.stages import Stage, call, call_as_it_is
from tests.train.ranks import Job

pytestmark = pytest.mark.torch

# Qwen3 has a norm on each head, whose gradient tensor parallelism must add up. Most sizes split unevenly.
CONFIG = TINY | {"model_type": "qwen3", "head_dim": 6, "num_key_value_heads": 2, "hidden_size": 30}
CONFIG["intermediate_size"] = 42 if torch.__version__ >= "2.13" else 44
CONFIG["vocab_size"] = 2101  # so that the loss is taken in chunks
ARGUMENTS = {"config": CONFIG, "steps": 4, "batch_size": 3, "log_every": 1}


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("unsharded"), "pretrain", save_every=2, **ARGUMENTS).run()


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"micro_batch_size": 1, "activation_checkpointing": True}),
        (4, {"shards": 2, "micro_batch_size": 1}),
        (4, {"tensor_parallel": 2, "activation_checkpointing": True, "micro_batch_size": 1}),
        (4, {"tensor_parallel": 2, "shards": 1}),
    ],
    ids=["accumulated", "hsdp with an idle rank", "fsdp and tp", "replicas and tp"],
)
def test_it_matches_an_unsharded_run(tmp_path, unsharded, ranks, options):
    stage = Stage(tmp_path, "pretrain", **ARGUMENTS, **options)
    stage.run(ranks, call_as_it_is if options.get("shards") == 1 else call)
    for name in ("loss", "grad_norm"):
        assert stage.series(name) == pytest.approx(unsharded.series(name), rel=1e-4)
    torch.testing.assert_close(stage.weights(), unsharded.weights(), rtol=0, atol=1e-4)

    saved, stage.arguments = stage.weights(), ARGUMENTS
    torch.testing.assert_close(stage.run(1).weights(), saved, rtol=0, atol=0)  # by way of its checkpoint


def test_an_unsharded_checkpoint_goes_on_under_tensor_parallelism(tmp_path, unsharded):
    stage = Stage(tmp_path, "pretrain", tensor_parallel=2, **ARGUMENTS)
    (stage.checkpoints / "step-2").symlink_to(unsharded.checkpoints / "step-2")
    assert stage.run(4).series("grad_norm") == pytest.approx(unsharded.series("grad_norm")[2:], rel=1e-4)


def test_sampling_and_loading_under_tensor_parallelism(tmp_path, unsharded):
    arguments = {
        "model": unsharded.output,
        "reward": "tests.recipes.stages:noisy_reward",
        "max_new_tokens": 3,
    }
    arguments |= {"steps": 2, "batch_size": 1, "group_size": 5, "log_every": 1}
    plain = Stage(tmp_path / "plain", "grpo", **arguments).run()
    split = Stage(tmp_path / "split", "grpo", tensor_parallel=2, **arguments).run(4)
    assert split.series("reward") == plain.series("reward")
    assert split.series("grad_norm") == pytest.approx(plain.series("grad_norm"), rel=1e-3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_bf16_stays_close_and_keeps_fp32_weights(tmp_path, unsharded, ranks):
    stage = Stage(tmp_path, "pretrain", precision="bf16", **ARGUMENTS).run(ranks)
    assert stage.series("grad_norm") != unsharded.series("grad_norm")
    assert stage.series() == pytest.approx(unsharded.series(), rel=0.01)
    assert {tensor.dtype for tensor in stage.weights().values()} == {torch.float32}


class Routed(torch.nn.Module):
    """As in transformers 4: each expert is a module, and runs only if it gets a token."""

    def __init__(self, width):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(2))

    def forward(self, hidden):
        return self.experts[hidden.shape[1] % 2](hidden)


def expert_gradients():
    layout, model = Layout(setup(), 1, None), build.skeleton(source.new(None, None).config)
    routed = model.model.layers[0].mlp = Routed(TINY["hidden_size"])
    torch.manual_seed(0)
    build.materialize(model, layout, torch.float32, initialize=True, recompute=True)
    for row in layout.share(2):
        model(torch.arange(2 + row)[None], use_cache=False).logits.square().sum().backward()
    return [export._whole(expert.weight.grad).tolist() for expert in routed.experts]


def test_ranks_whose_tokens_go_to_different_experts_keep_their_gradients_apart():
    alone, sharded = (torch.tensor(Job(ranks, expert_gradients).results()[0]) for ranks in (1, 2))
    torch.testing.assert_close(sharded, alone, rtol=1e-4, atol=1e-4)


def in_small_files(recipe, arguments):
    export.FILE_BYTES = 20_000
    call(recipe, arguments)


def test_an_export_in_several_files_holds_every_row_and_loads_again(tmp_path, unsharded):
    stage = Stage(tmp_path / "export", "pretrain", **ARGUMENTS).run(2, in_small_files)
    assert len(list(stage.output.glob("model-*.safetensors"))) > 2
    opened = AutoModelForCausalLM.from_pretrained(stage.output).state_dict()
    expected = unsharded.weights()
    torch.testing.assert_close({name: opened[name] for name in expected}, expected, rtol=0, atol=1e-4)

    scores = [
        Stage(tmp_path / str(ranks), "evaluate", model=model, limit=3, max_new_tokens=2).run(ranks).metrics()
        for ranks, model in [(2, stage.output), (1, unsharded.output)]
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 3}, "does not divide 2 ranks"),
        ({"tensor_parallel": 2, "config": CONFIG | {"num_key_value_heads": 1}}, "num_key_value_heads"),
    ],
)
def test_an_impossible_layout_is_explained(tmp_path, options, message):
    assert all(message in line for line in Stage(tmp_path, "pretrain", **options).start(2).errors())


def under_torch_2_8(recipe, arguments):
    torch.__version__ = type(torch.__version__)("2.8.0")
    call(recipe, arguments)


def test_an_uneven_split_is_refused_where_torch_gets_it_wrong(tmp_path):
    stage = Stage(tmp_path, "pretrain", tensor_parallel=2, config=CONFIG | {"intermediate_size": 42})
    assert all("42 rows cut into 2 x 2" in line for line in stage.start(4, under_torch_2_8).errors())
