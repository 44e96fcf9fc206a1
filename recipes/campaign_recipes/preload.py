"""What a recipe's warm parent imports: the recipes, and what their libraries load only when it is used."""

import importlib
import logging

from campaign_recipes import evaluate, grpo, pretrain, sft  # noqa: F401

_LAZY = (
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)

for _name in _LAZY:
    try:
        importlib.import_module(_name)
    except ImportError as error:  # another version of transformers may lack one, and then does not need it
        logging.getLogger(__name__).debug("Cannot preload %s: %s", _name, error)
