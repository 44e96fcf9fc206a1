"""What every recipe starts with: ranks, inputs, a tokenizer and a model."""

import atexit
import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers

from campaign.base.errors import BadInput
from campaign.base.text import read_text
from campaign.train import setup
from campaign.train.ranks import Ranks
from campaign.train.reporting import announce
from campaign_recipes import demo
from campaign_recipes.catalog import (
    VALIDATION,
    Common,
    FineTune,
    Lora,
    RowReading,
    Sampling,
    Training,
    is_data,
)
from campaign_recipes.data.convert import readable
from campaign_recipes.data.encoding import Encoder, TokenSequence
from campaign_recipes.data.examples import Example, renamed
from campaign_recipes.data.files import DataFile, Row
from campaign_recipes.data.inputs import input_files
from campaign_recipes.data.mixture import MixedRows
from campaign_recipes.data.rows import Rows
from campaign_recipes.data.template import PLAIN_TEMPLATE
from campaign_recipes.layout import Layout
from campaign_recipes.model import build, packing, source, weights
from campaign_recipes.model.attention import AttentionCheck
from campaign_recipes.model.lora import LoraLayers
from campaign_recipes.model.policy import Policy

T = TypeVar("T")

_SMALL = 5_000_000  # parameters; such a model gets the demo's defaults


class Context:
    """Opens a recipe's model and data on every rank, and picks the defaults that depend on them."""

    def __init__(self, arguments: Common, config: dict[str, Any] | str | None, tokenizer: str | None) -> None:
        self.arguments = arguments
        self.layout = Layout(setup(), arguments.tensor_parallel, arguments.shards)
        self.ranks = Ranks()
        self.say = self.ranks.say
        if isinstance(arguments, Training) and self.ranks.rank == 0:
            announce("steps", "keep")  # so early that the collectives of set-up are not taken for steps
        # One rank reads the small files, and asks the hub, for all.
        self.source = self.ranks.first(lambda: self._open_source(config, tokenizer))
        lenient = isinstance(arguments, RowReading) and arguments.allow_dropped
        self.encoder = Encoder(self.source.tokenizer, self._note_dropped if lenient else None)
        self.encoder.template.now = self.ranks.first(datetime.now)
        model = build.skeleton(self.source.config)
        self.parameters = sum(each.numel() for each in model.parameters())
        self.small = self.parameters < _SMALL
        if self.small:
            torch.set_num_threads(1)  # more would only wait for each other
        self.seq_len = source.sequence_length(self.source.config, arguments.seq_len)
        self.packing = isinstance(arguments, FineTune) and arguments.packing
        if self.packing:
            packing.check(model.config, self.seq_len)
        self._said_cut = self._said_dropped = False

    def policy(self, *, resuming: bool = False, recompute: bool = False, lora: Lora | None = None) -> Policy:
        """The starting model. When `resuming`, its weights are left for the checkpoint to fill."""
        torch.manual_seed(self.arguments.seed)
        model, dtype, stored = build.skeleton(self.source.config), self._dtype(), self.source.weights
        adapters = LoraLayers.choose(model, build.blocks(model), lora, stored) if lora else None
        if adapters:
            adapters.inject(model)
        build.materialize(model, self.layout, dtype, initialize=not (resuming or stored), recompute=recompute)
        if stored and not resuming:
            weights.load(model, stored, self.ranks)
        if adapters and not resuming:
            weights.start_adapters(model, adapters, self.arguments.seed)
        check = AttentionCheck(1 if recompute else len(build.blocks(model)), self.say)
        return Policy(model.eval(), self.layout, dtype, self.arguments.micro_batch_size, check, adapters)

    def data_files(self, name: str, demo_split: str) -> list[DataFile]:
        root, validation = input_path(name), input_path(VALIDATION)
        if root is None:
            self.say("no data input: using the built-in demo task, sorting six digits")
            content = demo.jsonl(demo_split)
            return [DataFile(Path(f"demo-{demo_split}.jsonl"), len(content), "jsonl", content=content)]
        files = self.ranks.first(lambda: input_files(self.arguments, name, root, validation, self.say))
        names = ", ".join(file.path.name for file in files[:3])
        if len(files) > 3:
            names += f" and {len(files) - 3} more"
        self.say(f"{name}: {names} ({sum(file.size for file in files):,} bytes)")
        return readable(files, _data_cache(), self.ranks)

    def rows(self, name: str, demo_split: str, interpret: Callable[[Row], T]) -> Rows[T]:
        own, files = self.arguments.for_input(name), self.data_files(name, demo_split)
        assert isinstance(own, RowReading)
        return Rows(files, lambda row: interpret(renamed(row, own.columns, own.ignore_fields)), self.ranks)

    def training_rows(self, demo_split: str, interpret: Callable[[Row], T]) -> tuple[MixedRows[T], int]:
        """The rows of all data inputs, and the number of steps."""
        arguments = self.arguments
        assert isinstance(arguments, Training)
        parts = {name: self.rows(name, demo_split, interpret) for name in data_inputs()}
        mixture = MixedRows(parts, arguments.weights, arguments.seed)
        steps = arguments.steps_for(len(mixture))
        self.say(mixture.describe(steps * arguments.batch_size))
        return mixture, steps

    def supervised(self, rows: Rows[Any], index: int, example: Example) -> TokenSequence:
        with _located(rows, index):
            sample = self.encoder.supervised(example)
        self._note_cut(rows, index, len(sample.tokens), self.seq_len)
        return sample.cut(self.seq_len)

    def prompt(self, rows: Rows[Any], index: int, example: Example, answer_length: int) -> list[int]:
        with _located(rows, index):
            tokens = self.encoder.prompt(example)
        room = self.seq_len - answer_length
        self._note_cut(rows, index, len(tokens), room)
        return tokens[-room:]

    def answer_length(self, arguments: Sampling) -> int:
        length = arguments.max_new_tokens or min(16 if self.small else 256, self.seq_len // 2)
        if length >= self.seq_len:
            raise BadInput(
                f"max_new_tokens is {length}, which leaves no room for a prompt in {self.seq_len} tokens"
            )
        return length

    def text(self, answer: list[int]) -> str:
        return self.encoder.text(answer[:-1] if answer[-1] in self.source.stop_tokens else answer)

    def _note_cut(self, rows: Rows[Any], index: int, length: int, room: int) -> None:
        if length > room and not self._said_cut:
            self._said_cut = True
            self.say(f"{rows.where(index)} has {length} tokens; such rows are cut to {room} (see seq_len)")

    def _note_dropped(self, what: str) -> None:
        if not self._said_dropped:
            self._said_dropped = True
            self.say(f"warning: the chat template drops parts of rows, first {what} (see allow_dropped)")

    def _open_source(self, config: dict[str, Any] | str | None, tokenizer: str | None) -> source.ModelSource:
        folder = input_path("model")
        if not folder and not config:
            self.say("no model input and no config: starting a tiny Llama from random weights")
        opened = source.trained(folder) if folder else source.new(config, tokenizer)
        if self.arguments.chat_template:
            opened.tokenizer.chat_template = read_text(Path(self.arguments.chat_template))
        opened.tokenizer.chat_template = opened.tokenizer.chat_template or PLAIN_TEMPLATE
        # A base model's template often ends a reply with a token at which its generation would not stop.
        if (closer := Encoder(opened.tokenizer).turn_end()) not in (None, *opened.stop_tokens):
            opened.generation.eos_token_id = [*opened.stop_tokens, closer]
        return opened

    def _dtype(self) -> torch.dtype:
        kind, precision = self.layout.device.type, self.arguments.precision
        if precision == "auto" and kind in ("cuda", "xpu"):
            precision = "bf16" if torch.get_device_module(kind).is_bf16_supported(False) else "fp32"
        return torch.bfloat16 if precision == "bf16" else torch.float32


@contextlib.contextmanager
def started(
    arguments: Common, config: dict[str, Any] | str | None = None, tokenizer: str | None = None
) -> Iterator[Context]:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    atexit.register(gc.freeze)  # or the exit spends a second collecting what torch has imported
    joined_before = dist.is_initialized()

    context = Context(arguments, config, tokenizer)

    def leave() -> None:
        # A process group that lives until the interpreter ends can abort it, which would read as a crash.
        if dist.is_initialized() and not joined_before:
            dist.destroy_process_group()

    try:
        yield context
    except SystemExit:  # all ranks agreed to stop; after any other error, they may be anywhere
        leave()
        raise
    leave()


def output(name: str) -> Path:
    variable = f"CAMPAIGN_OUTPUT_{name.upper()}"
    if not os.environ.get(variable):
        raise BadInput(f"{variable} is not set: a recipe runs as a stage of a campaign")
    return Path(os.environ[variable])


def _data_cache() -> Path:
    """The stages of a campaign share their converted files."""
    return Path(os.environ.get("CAMPAIGN_DIR") or os.environ.get("CAMPAIGN_STAGING", "."), "converted-data")


def data_inputs() -> list[str]:
    """The names of the training data's parts, in a fixed order."""
    prefix = "CAMPAIGN_INPUT_"
    names = (key.removeprefix(prefix).lower() for key in os.environ if key.startswith(prefix))
    return sorted(name for name in names if is_data(name) and input_path(name)) or ["data"]


def input_path(name: str) -> Path | None:
    value = os.environ.get(f"CAMPAIGN_INPUT_{name.upper()}")
    return Path(value) if value else None


@contextlib.contextmanager
def _located(rows: Rows[Any], index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadInput(f"{rows.where(index)}: {error}") from None
