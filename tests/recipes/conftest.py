import pytest


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A finished stage, of a model with dropout and grouped-query attention."""
    from campaign_recipes.model.source import TINY
    from tests.recipes.stages import Stage

    config = TINY | {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_key_value_heads": 2,
        "attention_dropout": 0.1,
    }
    return Stage(tmp_path_factory.mktemp("pretrained"), "pretrain", config=config, steps=40, lr=0.01).run()
