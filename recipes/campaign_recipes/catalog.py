"""The built-in recipes and their arguments. This module loads without torch."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from campaign.plugins import Recipe, RecipeInput
from campaign.spec.model import Model
from campaign.spec.problems import advice, listing

_FUNCTION = r"^[^\W\d][\w.]*:[^\W\d][\w.]*$"
_PROBE_LOSS = "Refuse a checkpoint whose loss on the first batch has risen by half since the previous one."
EXACT_MATCH = "campaign_recipes.rewards:exact_match"
VALIDATION = "validation"

Column = Literal[
    "messages", "prompt", "question", "input", "completion", "answer", "system", "history", "tools", "text"
]
TokenDtype = Literal["uint16", "uint32", "int32", "int64"]


def plain_name(name: str) -> str:
    """An input's name, as far as its environment variable keeps it."""
    return name.lower().replace("-", "_")


def is_data(name: str) -> bool:
    """Whether an input is a part of the training data."""
    return plain_name(name).partition("_")[0] == "data"


class Lora(Model):
    """Trains a pair of thin matrices beside each linear layer, and leaves the model's own weights frozen."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    rank: int = Field(16, ge=1, description="The matrices' inner size.")
    alpha: float | None = Field(
        None, gt=0, description="Scales them by alpha / rank; by default twice the rank."
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="On their input.")
    target_modules: list[str] = Field(
        [], description="The ends of the layers' names, such as q_proj; by default every linear layer."
    )

    @field_validator("target_modules", mode="before")
    @classmethod
    def _takes_one_name(cls, given: Any) -> Any:
        if isinstance(given, str):
            return [] if given == "all-linear" else given.replace(",", " ").split()
        return given


class InputSettings(Model):
    """How one input is read, where that differs from the others."""

    model_config = ConfigDict(strict=True)

    files: str | None = Field(None, min_length=1)
    columns: dict[Column, str] = Field({})
    ignore_fields: list[str] = Field([])
    text_field: str = "text"
    token_dtype: TokenDtype | None = None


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

    def for_input(self, name: str) -> Self:
        """The arguments with which this input is read."""
        return self


class RowReading(Common):
    """The arguments of the recipes that read prompts and chats."""

    columns: dict[Column, str] = Field(
        {}, description="For a name that the recipe reads, the data's column, such as {question: Title}."
    )
    ignore_fields: list[str] = Field([], description="Keys of rows and messages that are not to be read.")
    allow_dropped: bool = Field(
        False, description="Log, not refuse, what the chat template drops from a row."
    )


class Training(Common):
    """The arguments of the recipes that change weights."""

    steps: int | None = Field(ge=1)
    epochs: float | None = Field(None, gt=0, description="Passes over the data, in the place of steps.")
    mixture: dict[str, Annotated[float, Field(gt=0)]] = Field(
        {}, description="Each data input's weight in a batch; by default its size."
    )
    per_input: dict[str, InputSettings] = Field({}, description="By input, its own files, columns and so on.")
    validate_every: int | None = Field(
        None, ge=1, description="Steps between scores of the validation input; by default a tenth of them."
    )
    validation_limit: int | None = Field(None, ge=1, description="Score only so many validation rows.")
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
    peak_tflops: float | None = Field(None, gt=0, description="Of one rank's device, for the MFU.")

    @model_validator(mode="before")
    @classmethod
    def _has_steps_or_epochs(cls, given: Any) -> Any:
        """With `epochs`, `steps` is None: only the job can tell how many there are."""
        if not isinstance(given, dict):
            return given
        if given.get("epochs") is None:
            return {key: value for key, value in given.items() if key != "steps" or value is not None}
        if given.get("steps") is not None:
            raise ValueError("give steps or epochs, not both")
        return given | {"steps": None}

    @model_validator(mode="after")
    def _takes_each_setting_per_input(self) -> Self:
        for name, settings in self.per_input.items():
            if foreign := settings.model_fields_set - type(self).model_fields.keys():
                raise ValueError(f"per_input.{name}: this recipe has no {min(foreign)}")
        return self

    @property
    def weights(self) -> dict[str, float]:
        return {plain_name(name): weight for name, weight in self.mixture.items()}

    def for_input(self, name: str) -> Self:
        # `files` picks the training files, which a validation folder may hold too.
        own: dict[str, Any] = {"files": None} if name == VALIDATION else {}
        for typed, settings in self.per_input.items():
            if plain_name(typed) == plain_name(name):
                own |= settings.model_dump(exclude_unset=True)
        return self.model_copy(update=own)

    def steps_for(self, rows: float) -> int:
        """How many steps there are, if an epoch has so many rows."""
        return self.steps or max(1, math.ceil(round((self.epochs or 0) * rows / self.batch_size, 6)))


class Tuning(Training):
    """The arguments of the recipes that can train adapters."""

    lora: Lora | None = Field(None, description="Train LoRA adapters, and export them merged and apart.")

    @field_validator("lora", mode="before")
    @classmethod
    def _takes_a_flag(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    @model_validator(mode="after")
    def _splits_no_adapter(self) -> Self:
        if self.lora and self.tensor_parallel > 1:
            raise ValueError("lora needs a tensor_parallel of 1; `shards` splits a large model")
        return self


class Pretrain(Training):
    """The arguments of `pretrain`."""

    steps: int | None = Field(400, ge=1, description="Optimizer steps.")
    batch_size: int = Field(16, ge=1, description="Packed sequences in a step, over all ranks.")
    config: dict[str, Any] | str | None = Field(
        None, description="A new model's Hugging Face config: its keys, a file, a folder or a hub name."
    )
    tokenizer: str | None = Field(
        None, description="A new model's tokenizer: a folder or a hub name; by default one token a byte."
    )
    text_field: str = Field("text", description="The column that holds a row's text.")
    token_dtype: TokenDtype | None = Field(
        None, description="Of raw token files; by default uint16 if the vocabulary fits, else uint32."
    )
    probe_loss: bool = Field(False, description=_PROBE_LOSS)
    skip_bad_rows: bool = Field(False, description="Log and skip a row that cannot be read.")
    shuffle: bool = Field(False, description="Read the documents in a new random order in each epoch.")

    @field_validator("config")
    @classmethod
    def _names_its_architecture(cls, config: dict[str, Any] | str | None) -> dict[str, Any] | str | None:
        if isinstance(config, dict) and not isinstance(config.get("model_type"), str):
            raise ValueError("needs a model_type, such as llama")
        return config


class FineTune(Tuning, RowReading):
    """The arguments of `sft`."""

    steps: int | None = Field(729, ge=1, description="Optimizer steps.")
    probe_loss: bool = Field(False, description=_PROBE_LOSS)
    packing: bool = Field(
        False, description="Lay a pass's rows end to end, with no padding. The loss is the same."
    )


class Sampling(RowReading):
    """The arguments of the recipes that generate answers and score them."""

    reward: str = Field(EXACT_MATCH, pattern=_FUNCTION, description="Scores an answer: module:function.")
    rewards: dict[Annotated[str, Field(pattern=_FUNCTION)], float] = Field(
        {}, description="In the place of reward: several, each with its weight in their sum."
    )
    max_new_tokens: int | None = Field(
        None, ge=1, description="The longest answer; by default 256, or 16 for a small model."
    )

    @model_validator(mode="after")
    def _leaves_room_for_a_prompt(self) -> Self:
        if self.seq_len and self.max_new_tokens and self.max_new_tokens >= self.seq_len:
            raise ValueError("max_new_tokens must be less than seq_len, which also holds the prompt")
        return self

    @model_validator(mode="after")
    def _has_one_kind_of_reward(self) -> Self:
        if self.rewards and self.reward != EXACT_MATCH:
            raise ValueError("give reward or rewards, not both")
        if self.rewards and not any(self.rewards.values()):
            raise ValueError("rewards needs a weight other than 0")
        return self

    @property
    def reward_weights(self) -> dict[str, float]:
        return self.rewards or {self.reward: 1}


class Reinforce(Tuning, Sampling):
    """The arguments of `grpo`."""

    steps: int | None = Field(150, ge=1, description="Rounds of sampling and learning.")
    batch_size: int = Field(16, ge=1, description="Prompts in a step, over all ranks.")
    group_size: int = Field(8, ge=2, description="Answers sampled for each prompt.")
    temperature: float = Field(1.0, gt=0, description="Of the sampling.")
    updates_per_step: int = Field(1, ge=1, description="Optimizer updates on each round's samples.")
    clip_ratio: float = Field(0.2, gt=0, description="How far a token's probability ratio may move from 1.")
    kl: float = Field(0.0, ge=0, description="The weight of the KL penalty to the starting model.")

    @model_validator(mode="after")
    def _has_no_dropout(self) -> Self:
        if self.lora and self.lora.dropout:
            raise ValueError("grpo trains without dropout: remove lora.dropout")
        return self


class Evaluate(Sampling):
    """The arguments of `evaluate`."""

    batch_size: int = Field(128, ge=1, description="Rows scored at a time, over all ranks.")
    limit: int | None = Field(None, ge=1, description="Score only the first so many rows.")


def _export_name(arguments: Training) -> dict[str, str]:
    length = arguments.steps or f"{arguments.epochs:g}-epochs".replace(".", "_")
    return {"hf": f"checkpoint-{length}-hf"}


def _settings_fit_inputs(arguments: Training, inputs: frozenset[str]) -> str | None:
    parts = sorted(plain_name(name) for name in inputs if is_data(name))
    readable = [*parts, *(inputs & {VALIDATION})]
    for key, names, known in (
        ("mixture", arguments.mixture, parts),
        ("per_input", arguments.per_input, readable),
    ):
        for name in names:
            if plain_name(name) not in known:
                return f"{key} names {name}, which is not one of the stage's data inputs{advice(name, known)}"
    if arguments.mixture and (unweighted := [name for name in parts if name not in arguments.weights]):
        return f"mixture needs a weight for {listing(unweighted)} too"
    for key in ("validate_every", "validation_limit"):
        if getattr(arguments, key) and VALIDATION not in inputs:
            return f"{key} needs the input {VALIDATION}"
    return None


def _check_pretraining(arguments: Pretrain, inputs: frozenset[str]) -> str | None:
    if "model" in inputs and (arguments.config is not None or arguments.tokenizer is not None):
        return "the model input brings its own config and tokenizer: drop the input, or config and tokenizer"
    return _settings_fit_inputs(arguments, inputs)


def _reward_names(arguments: Common) -> list[str]:
    if not isinstance(arguments, Sampling):
        return []
    return [name for name in arguments.reward_weights if name != EXACT_MATCH]


def _preview(arguments: Common, inputs: Mapping[str, Path | None], row: int | None) -> list[str]:
    from campaign_recipes.data.preview import preview

    return preview(arguments, inputs, row)


_MODEL_TYPES = ("hf-checkpoint", "dcp-checkpoint", "directory")
_DATA = RecipeInput(("dataset", "file", "directory"), required=False)
_recipe = functools.partial(
    Recipe,
    keep=3,
    preload=("campaign_recipes.preload",),
    uses_campaign_train=True,
    preview=_preview,
    named_functions=_reward_names,
)
_training = functools.partial(
    _recipe,
    inputs={
        "model": RecipeInput(_MODEL_TYPES, required=False, whole_model=True),
        "data": dataclasses.replace(_DATA, several=True),
        VALIDATION: _DATA,
    },
    outputs={"hf": "hf-checkpoint"},
    artifact_names=_export_name,
    check_inputs=_settings_fit_inputs,
)

PRETRAIN = _training("campaign_recipes.pretrain:run", Pretrain, check_inputs=_check_pretraining)
SFT = _training("campaign_recipes.sft:run", FineTune)
GRPO = _training("campaign_recipes.grpo:run", Reinforce, guard_kind="policy")
EVALUATE = _recipe(
    "campaign_recipes.evaluate:run",
    Evaluate,
    {"model": RecipeInput(_MODEL_TYPES, whole_model=True), "data": _DATA},
    {"metrics": "metrics"},
)
