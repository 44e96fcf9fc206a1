"""Programs that start their own ranks, under a stage that has set `RANK` for them."""

import importlib.util
import re

import pytest

from campaign.node.hook.own_launchers import LauncherConflict, trl_as_ranks

ONE = {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
TWO_HERE = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
TWO_NODES = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
SCRIPT = "-m trl.scripts.sft --bf16"
JOINS = """
import torch.distributed as dist
dist.init_process_group("gloo")
print(f"is {dist.get_rank()} of {dist.get_world_size()}\\n", end="")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("flags", "config", "env", "runs"),
    [
        ("", "", ONE, None),
        ("", "", {}, None),
        ("--nproc_per_node 2", "", ONE, None),
        ("", "seed: 1", TWO_HERE, SCRIPT),
        ("--nproc_per_node 2", "", TWO_HERE, SCRIPT),
        ("--nproc-per-node=2", "num_processes: 2  # both", TWO_HERE, SCRIPT),
        ("", "", TWO_NODES, SCRIPT),
        ("", "", TWO_NODES | {"PET_NPROC_PER_NODE": "4"}, f"-m torch.distributed.run {SCRIPT}"),
        ("", "", TWO_NODES | {"PET_NPROC_PER_NODE": "4", "TORCHELASTIC_RUN_ID": "a"}, SCRIPT),
        ("", "accelerate_config: zero2", TWO_NODES | {"PET_NPROC_PER_NODE": "4"}, None),
    ],
)
def test_who_starts_the_ranks_of_trl(flags, config, env, runs):
    assert trl_as_ranks(f"sft {flags} --bf16".split(), config, env) == (runs and runs.split())


@pytest.mark.parametrize(
    ("flags", "config"),
    [("--nproc_per_node 4", ""), ("--accelerate_config zero2", ""), ("", "accelerate_config: zero2")],
)
def test_trl_may_not_start_ranks_in_each_rank(flags, config):
    with pytest.raises(LauncherConflict, match="launch: nodes"):
        trl_as_ranks(f"sft {flags}".split(), config, TWO_HERE)


def ranks_heard(rig):
    return sorted(re.findall(r"is (\d of \d)", rig.output))


def write_tiny_model(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "end": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=3, **sizes)).save_pretrained(folder)


@pytest.mark.trainers
@pytest.mark.parametrize(
    ("flags", "keys", "steps"),
    [
        ("", {}, 4),
        ("", {"ranks_per_node": 2}, 2),
        ("--nproc_per_node 2", {"ranks_per_node": 2, "launch": "once"}, 2),
    ],
    ids=["one rank", "two ranks", "once"],
)
def test_the_trl_command_shares_one_epoch_among_its_ranks(rig, flags, keys, steps):
    pytest.importorskip("trl")
    write_tiny_model(rig.folder / "model")
    (rig.folder / "data").mkdir()
    (rig.folder / "data/train.jsonl").write_text('{"text": "a b a b"}\n' * 4)
    command = (
        f"HF_HOME=cache HF_HUB_OFFLINE=1 trl sft {flags} --model_name_or_path model --dataset_name data "
        "--use_cpu --bf16 false --output_dir out --num_train_epochs 1 --per_device_train_batch_size 1 "
        '&& echo "then rank ${RANK-unset}"'
    )
    assert rig.run(command, **keys).exit_code == 0, rig.output
    assert [path.name for path in rig.folder.glob("out/checkpoint-*")] == [f"checkpoint-{steps}"]
    assert ("then rank unset" if "launch" in keys else "then rank 0") in rig.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "launcher", "ranks"),
    [
        ("torch", "torchrun --standalone --nproc_per_node 2", ["0 of 2", "1 of 2"]),
        ("accelerate", "accelerate launch", ["0 of 1"]),
        ("deepspeed", "DS_ACCELERATOR=cpu deepspeed --master_port $MASTER_PORT -i localhost:0", ["0 of 1"]),
    ],
    ids=["torchrun", "accelerate", "deepspeed"],
)
def test_a_launcher_under_a_stage_of_one_rank(rig, package, launcher, ranks):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    rig.write(train=JOINS)
    assert (rig.run(f"{launcher} train.py").exit_code, ranks_heard(rig)) == (0, ranks), rig.output


@pytest.mark.slow
def test_lightning_starts_the_ranks_that_a_stage_of_one_rank_lacks(rig):
    pytest.importorskip("lightning")
    rig.write(
        train="""
from lightning.fabric import Fabric
print("at first rank", os.environ.get("RANK"))
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
print(f"is {fabric.global_rank} of {fabric.world_size}\\n", end="")
fabric.barrier()
"""
    )
    assert (rig.run("python train.py").exit_code, ranks_heard(rig)) == (0, ["0 of 2", "1 of 2"]), rig.output
    assert "at first rank 0" in rig.output
