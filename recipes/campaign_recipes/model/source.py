"""Where a model comes from: its config, its tokenizer and, unless it is new, its weights."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from campaign.artifacts.checksums import file_names
from campaign.base.errors import BadInput
from campaign.base.text import read_text
from campaign.train.errors import one_line

TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}

_LONGEST_DEFAULT = 2048
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class ModelSource:
    """What a model is built from. A new model has no `weights`."""

    config: Any
    tokenizer: Any
    generation: Any
    weights: Path | None = None

    @property
    def stop_tokens(self) -> list[int]:
        listed = self.generation.eos_token_id
        return sorted(
            {self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
        )

    def files(self) -> dict[str, bytes]:
        """Everything that a model's folder holds besides the weights."""
        with tempfile.TemporaryDirectory() as name:
            self.config.save_pretrained(name)
            self.tokenizer.save_pretrained(name)
            # Not `save_pretrained`, which refuses settings that many published models have.
            self.generation.to_json_file(Path(name, "generation_config.json"))
            return {file: Path(name, file).read_bytes() for file in file_names(Path(name))}


def trained(folder: Path) -> ModelSource:
    """A Hugging Face folder, or a checkpoint that a recipe wrote."""
    if not (folder / "config.json").is_file():
        advice = "merge the adapter first" if (folder / "adapter_config.json").exists() else "export it first"
        raise BadInput(f"{folder} has no config.json, so a recipe cannot tell which model it holds: {advice}")
    if not _has_tokenizer(folder):
        raise BadInput(f"{folder} has no tokenizer: save the model's tokenizer into it")
    config = _open(AutoConfig, folder, "config")
    described = (folder / "generation_config.json").is_file()
    generation = _open(GenerationConfig, folder, "generation config") if described else None
    tokenizer = _open(AutoTokenizer, folder, "tokenizer")
    return _checked(
        ModelSource(config, tokenizer, generation or GenerationConfig.from_model_config(config), folder)
    )


def new(config: dict[str, Any] | str | None, tokenizer_name: str | None) -> ModelSource:
    if isinstance(config, str) and Path(config).is_file():
        config = _read_json(Path(config))
    if tokenizer_name is None and isinstance(config, str):
        tokenizer_name = config if not Path(config).is_dir() or _has_tokenizer(Path(config)) else None
    tokenizer = _open(AutoTokenizer, tokenizer_name, "tokenizer") if tokenizer_name else byte_tokenizer()

    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
    if isinstance(config, str):
        made = _open(AutoConfig, config, "config")
        made.update(special)
    else:
        made = _from_keys({"vocab_size": len(tokenizer), "pad_token_id": None} | (config or TINY) | special)
    return _checked(ModelSource(made, tokenizer, GenerationConfig.from_model_config(made)))


def sequence_length(config: Any, wanted: int | None) -> int:
    limit: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    if wanted and limit and wanted > limit:
        raise BadInput(f"seq_len is {wanted}, but the model has only {limit} positions")
    return wanted or min(limit or _LONGEST_DEFAULT, _LONGEST_DEFAULT)


def byte_tokenizer() -> Any:
    """One token a byte, so that any text works with no download and no training."""
    symbols = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: at for at, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    wrap: Any = PreTrainedTokenizerFast
    return wrap(
        tokenizer_object=core,
        eos_token="<|end|>",
        pad_token="<|pad|>",
        model_input_names=["input_ids", "attention_mask"],
    )


def _from_keys(keys: dict[str, Any]) -> Any:
    if "model_type" not in keys:
        raise BadInput("config needs a model_type, such as llama")
    try:
        return AutoConfig.for_model(**keys)
    except Exception as error:
        raise BadInput(f"config: {one_line(error)[:300]}") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise BadInput(f"{path} is not a JSON config: {error}") from None


def _open(loader: Any, name: str | Path, what: str) -> Any:
    try:
        return loader.from_pretrained(str(name).removeprefix("hf://"))
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None):
            raise  # the disk's own error says more
        raise BadInput(f"cannot open the {what} {name}: {one_line(error)[:300]}") from None


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def _checked(source: ModelSource) -> ModelSource:
    if source.tokenizer.eos_token_id is None:
        raise BadInput("the tokenizer has no end-of-sequence token")
    if getattr(source.config, "quantization_config", None):
        raise BadInput("the model is quantized, and the recipes need its full weights")
    vocabulary = source.config.get_text_config().vocab_size
    if source.tokenizer.vocab_size > vocabulary or source.tokenizer.eos_token_id >= vocabulary:
        raise BadInput(f"the tokenizer has {len(source.tokenizer)} tokens, but vocab_size is {vocabulary}")
    return source
