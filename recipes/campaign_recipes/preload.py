"""What a recipe's warm parent imports: the recipes, and what their libraries load only when it is used."""

import contextlib
import importlib

from campaign_recipes import evaluate, grpo, pretrain, sft  # noqa: F401

_LAZY = (
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)

for _name in _LAZY:
    with contextlib.suppress(ImportError):  # another version may lack one, and then needs it neither
        importlib.import_module(_name)
