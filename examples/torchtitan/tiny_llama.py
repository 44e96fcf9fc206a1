"""An ordinary torchtitan configuration: a Llama of one layer that learns sums. $SUMS holds its data."""

import os

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader, SingleDatasetConfig
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

CONTEXT = 32


def pretrain() -> Trainer.Config:
    data, parallelism = os.environ["SUMS"], ParallelismConfig()
    model = build_model_config("debugmodel", seq_len=CONTEXT, parallelism=parallelism)
    model.layers = model.layers[:1]
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 16
    model.local_compile_regions = []
    sums = SingleDatasetConfig(
        source=IndexedJsonlSource.Config(patterns=(f"{data}/sums.jsonl",)), processor=TextProcessor.Config()
    )
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        hf_assets_path=data,
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=sums)),
        loss=CrossEntropyLoss.Config(),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=4),
        ),
        training=TrainingConfig(
            steps=40,
            max_context_length=CONTEXT,
            num_tokens_per_microbatch_per_dp_rank=CONTEXT,
            mixed_precision_param="float32",
        ),
        activation_remat=None,
        checkpointer=CheckpointManager.Config(interval=20),
        metrics=MetricsProcessor.Config(log_freq=1),
        debug=DebugConfig(seed=0),
    )


def anneal() -> Trainer.Config:
    config = pretrain()
    config.training.steps = 10
    config.optim.lr_scheduler = LRSchedulersContainer.Config(warmup_steps=0, decay_type="linear")
    return config
