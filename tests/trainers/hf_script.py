"""A Trainer script with its own `output_dir` and a bare `train()`. Its argument is more settings."""

import json
import sys

import hf_faults  # noqa: F401
from hf_tiny import new_trainer, rows

trainer = new_trainer(data=rows(64), **json.loads(sys.argv[1]))
trainer.train()
trainer.save_model("out/final")
