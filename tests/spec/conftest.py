import textwrap

import pytest

from campaign.base.errors import BadInput
from campaign.spec.load import load_plan


@pytest.fixture
def load(tmp_path):
    """Load campaign text, with `--set` values after it."""

    def load(text, *overrides, profile=None):
        file = tmp_path / "c.yaml"
        file.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return load_plan(file, profile, overrides)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    """The message with which campaign text is refused, without the folder."""

    def refusal(text, *overrides, profile=None):
        with pytest.raises(BadInput) as caught:
            load(text, *overrides, profile=profile)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
