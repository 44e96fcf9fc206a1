"""Makes a tiny untrained model, and sums to train it on, so that the example needs no download."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

WORDS = ["<pad>", "<end>", "+", "=", *map(str, range(20))]


def write_rows(folder: Path, rows: list[dict]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_all(model: Path, answers: Path, preferences: Path) -> None:
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>").save_pretrained(
        model
    )
    set_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, bos_token_id=None, eos_token_id=1, **shape)
    LlamaForCausalLM(config).save_pretrained(model)

    sums = [(f"{a} + {b} =", a + b) for a in range(10) for b in range(10)]
    write_rows(answers, [{"prompt": prompt, "completion": f" {total}"} for prompt, total in sums])
    write_rows(
        preferences,
        [{"prompt": prompt, "chosen": f" {total}", "rejected": f" {total + 1}"} for prompt, total in sums],
    )
