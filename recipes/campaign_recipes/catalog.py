"""The built-in recipes and their arguments. This module loads without torch."""

import functools
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from campaign.plugins import Recipe, RecipeInput
from campaign.spec.model import Model

_FUNCTION = r"^[^\W\d][\w.]*:[^\W\d][\w.]*$"
_PROBE_LOSS = "Refuse a checkpoint whose loss on the first batch has risen by half since the previous one."
EXACT_MATCH = "campaign_recipes.rewards:exact_match"


class Common(Model):
    """The arguments of every recipe."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    seed: int = Field(0, ge=0, lt=2**63, description="Fixes the first weights, data order and sampling.")
    batch_size: int = Field(32, ge=1, description="Rows in a step, over all ranks.")
    micro_batch_size: int | None = Field(
        None, ge=1, description="Sequences in one forward pass of a rank; by default about 4,096 tokens."
    )
    seq_len: int | None = Field(
        None, ge=2, description="The most tokens in a sequence; by default the model's limit, up to 2,048."
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        "auto", description="Of the arithmetic; auto is bf16 on accelerators that have it."
    )
    files: str | None = Field(None, min_length=1, description="A glob that picks files in a data folder.")
    chat_template: str | None = Field(None, description="A Jinja file to replace the tokenizer's template.")
    tensor_parallel: int = Field(1, ge=1, description="Ranks that split each layer's matrices.")
    shards: int | None = Field(
        None, ge=1, description="Pieces that FSDP cuts the model into; further ranks hold replicas (HSDP)."
    )


class Training(Common):
    """The arguments of the recipes that change weights."""

    steps: int = Field(ge=1)
    lr: float | None = Field(None, gt=0, description="The peak learning rate; by default by model size.")
    schedule: Literal["cosine", "linear", "constant", "wsd"] = Field(
        "cosine", description="After warm-up; wsd is constant, then linear over the last fifth."
    )
    warmup_steps: int | None = Field(None, ge=0, description="By default 5% of the steps, up to 2,000.")
    min_lr_ratio: float = Field(0.1, ge=0, le=1, description="The last learning rate, over the peak.")
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        [0.9, 0.98], min_length=2, max_length=2, description="AdamW's betas."
    )
    weight_decay: float = Field(0.01, ge=0, description="AdamW's decay, on matrices only.")
    max_grad_norm: float = Field(1.0, ge=0, description="Gradients are clipped to this norm; 0 never clips.")
    activation_checkpointing: bool = Field(False, description="Recompute each layer in the backward pass.")
    deterministic: bool = Field(False, description="Use only kernels that give the same bits in every run.")
    save_every: int | None = Field(
        None, ge=1, description="Steps between checkpoints, besides timed ones; 50 for a small model."
    )
    log_every: int | None = Field(
        None, ge=1, description="Steps between log lines; by default 1, or 10 for a small model."
    )
    export_precision: Literal["fp32", "bf16"] = Field("fp32", description="Of the exported weights.")


class Pretrain(Training):
    """The arguments of `pretrain`."""

    steps: int = Field(400, ge=1, description="Optimizer steps.")
    batch_size: int = Field(16, ge=1, description="Packed sequences in a step, over all ranks.")
    config: dict[str, Any] | str | None = Field(
        None, description="A new model's Hugging Face config: its keys, a file, a folder or a hub name."
    )
    tokenizer: str | None = Field(
        None, description="A new model's tokenizer: a folder or a hub name; by default one token a byte."
    )
    text_field: str = Field("text", description="The key of a JSONL row that holds its text.")
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = Field(
        None, description="Of .bin token files; by default uint16 if the vocabulary fits, else uint32."
    )
    probe_loss: bool = Field(False, description=_PROBE_LOSS)
    skip_bad_rows: bool = Field(False, description="Log and skip a row that cannot be read.")

    @field_validator("config")
    @classmethod
    def _names_its_architecture(cls, config: dict[str, Any] | str | None) -> dict[str, Any] | str | None:
        if isinstance(config, dict) and not isinstance(config.get("model_type"), str):
            raise ValueError("needs a model_type, such as llama")
        return config


class FineTune(Training):
    """The arguments of `sft`."""

    steps: int = Field(729, ge=1, description="Optimizer steps.")
    probe_loss: bool = Field(False, description=_PROBE_LOSS)


class Sampling(Common):
    """The arguments of the recipes that generate answers and score them."""

    reward: str = Field(EXACT_MATCH, pattern=_FUNCTION, description="Scores an answer: module:function.")
    max_new_tokens: int | None = Field(
        None, ge=1, description="The longest answer; by default 256, or 16 for a small model."
    )

    @model_validator(mode="after")
    def _leaves_room_for_a_prompt(self) -> Self:
        if self.seq_len and self.max_new_tokens and self.max_new_tokens >= self.seq_len:
            raise ValueError("max_new_tokens must be less than seq_len, which also holds the prompt")
        return self


class Reinforce(Training, Sampling):
    """The arguments of `grpo`."""

    steps: int = Field(150, ge=1, description="Rounds of sampling and learning.")
    batch_size: int = Field(16, ge=1, description="Prompts in a step, over all ranks.")
    group_size: int = Field(8, ge=2, description="Answers sampled for each prompt.")
    temperature: float = Field(1.0, gt=0, description="Of the sampling.")
    updates_per_step: int = Field(1, ge=1, description="Optimizer updates on each round's samples.")
    clip_ratio: float = Field(0.2, gt=0, description="How far a token's probability ratio may move from 1.")
    kl: float = Field(0.0, ge=0, description="The weight of the KL penalty to the starting model.")


class Evaluate(Sampling):
    """The arguments of `evaluate`."""

    batch_size: int = Field(128, ge=1, description="Rows scored at a time, over all ranks.")
    limit: int | None = Field(None, ge=1, description="Score only the first so many rows.")


def _export_name(arguments: Training) -> dict[str, str]:
    return {"hf": f"checkpoint-{arguments.steps}-hf"}


def _one_source_of_model(arguments: Pretrain, inputs: frozenset[str]) -> str | None:
    if "model" in inputs and (arguments.config is not None or arguments.tokenizer is not None):
        return "the model input brings its own config and tokenizer: drop the input, or config and tokenizer"
    return None


_MODEL_TYPES = ("hf-checkpoint", "dcp-checkpoint", "directory")
_DATA = RecipeInput(("dataset", "file", "directory"), required=False)
_TRAINING_INPUTS = {"model": RecipeInput(_MODEL_TYPES, required=False, whole_model=True), "data": _DATA}
_HF = {"hf": "hf-checkpoint"}
_recipe = functools.partial(Recipe, keep=3, preload=("campaign_recipes.preload",), uses_campaign_train=True)

PRETRAIN = _recipe(
    "campaign_recipes.pretrain:run",
    Pretrain,
    _TRAINING_INPUTS,
    _HF,
    _export_name,
    check_inputs=_one_source_of_model,
)
SFT = _recipe("campaign_recipes.sft:run", FineTune, _TRAINING_INPUTS, _HF, _export_name)
GRPO = _recipe(
    "campaign_recipes.grpo:run", Reinforce, _TRAINING_INPUTS, _HF, _export_name, guard_kind="policy"
)
EVALUATE = _recipe(
    "campaign_recipes.evaluate:run",
    Evaluate,
    {"model": RecipeInput(_MODEL_TYPES, whole_model=True), "data": _DATA},
    {"metrics": "metrics"},
)
