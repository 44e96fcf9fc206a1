"""Everything slow that a test's rank would import."""

import gc
import importlib

import torch

for name in (
    "pytest",
    "hypothesis.strategies",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "campaign.train",
    "transformers.models.llama.modeling_llama",
    "campaign_recipes.evaluate",
    "campaign_recipes.grpo",
    "campaign_recipes.pretrain",
    "campaign_recipes.sft",
):
    importlib.import_module(name)

torch.set_num_threads(1)
gc.freeze()
