"""Writes sums such as "7+12=19", and a tokenizer with one token for each character, into a folder."""

import json
import sys
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)

sums = (json.dumps({"text": f"{a}+{b}={a + b}"}) + "\n" for a in range(30) for b in range(30))
(folder / "sums.jsonl").write_text("".join(sums))

tokens = ["<s>", "</s>", "?", *"0123456789+="]
tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="?"))
tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), behavior="isolated")
tokenizer.save(str(folder / "tokenizer.json"))
(folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
