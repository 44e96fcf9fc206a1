"""Which attention kernel the recipes get, and what they say of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from campaign.base.errors import CampaignError
from campaign_recipes.model.attention import AttentionCall, describe
from tests.support.cluster import require

pytestmark = pytest.mark.torch

OLDEST = Path(sys.prefix, "transformers-4.56")
GIB = 2**30


@pytest.mark.parametrize("release", ["installed", "4.56"])
def test_no_release_of_transformers_hands_attention_a_dense_mask(tmp_path, release):
    require(release == "installed" or OLDEST.is_dir(), "`make setup` installs transformers 4.56")
    program = """if True:
        from campaign_recipes.model import attention
        from campaign_recipes.pretrain import run
        attention.describe = lambda call, *_: f"{call.kernel}, mask: {call.has_mask}"
        run(steps=2, precision="bf16")
    """
    env = os.environ | {"CAMPAIGN_OUTPUT_HF": "out", "CAMPAIGN_CHECKPOINTS": ".", "CAMPAIGN_DEVICE": "cpu"}
    env |= {"PYTHONPATH": str(OLDEST)} if release == "4.56" else {}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env, capture_output=True)
    assert done.stdout.count(b"flash_attention, mask: False") == 1, done.stdout + done.stderr


def test_the_log_names_the_kernel_that_really_ran(pretrained):
    """On a CPU, dropout rules out the fused kernel."""
    assert pretrained.job.log().count("attention: torch's math kernel\n") == 1


def test_the_math_kernel_is_refused_only_where_it_cannot_fit():
    call = AttentionCall("math", length=8192, scores=16 * 8192**2, has_mask=True)
    assert "passes a dense mask; at 8192 tokens it is slow and keeps 4.0 GiB" in describe(call, 1, 40 * GIB)
    assert "keeps 48.0 GiB" in describe(call, 12, None)
    with pytest.raises(CampaignError, match=r"keeps 48\.0 GiB, of the device's 40"):
        describe(call, 12, 40 * GIB)
    fused = AttentionCall("flash_attention", 8192, call.scores, has_mask=False)
    assert describe(fused, 12, GIB) == "attention: torch's flash_attention kernel"
