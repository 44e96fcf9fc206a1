"""The Megatron-LM example's command line, against a stand-in for pretrain_gpt.py."""

import json
import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/megatron/megatron.yaml"


@pytest.mark.slow
def test_the_example_saves_on_its_signal_and_skips_a_bad_batch_by_its_flag(project):
    checkout = project.root / "Megatron LM"
    checkout.mkdir()
    shutil.copy(Path(__file__).with_name("megatron_stand_in.py"), checkout / "pretrain_gpt.py")
    shutil.copy(EXAMPLE, project.folder)
    project.dir = project.folder / "runs/megatron"
    run = ("run", "megatron.yaml", "--set", f"pretrain.env.MEGATRON={checkout}")
    run += ("--set", "pretrain.ranks_per_node=1")

    project.cli(*run, "--detach")
    project.wait(lambda: " 130/" in project.cli("logs", "pretrain").stdout, "iteration 130")
    project.cli("stop")
    assert project.until_settled()["state"] == "stopped"  # and not done, though it exited with 0
    assert project.stage("pretrain")["checkpoint"]["step"] == 130

    project.cli(*run)
    last = project.dir / "stages/pretrain/checkpoints/iter_0001000/__0_0.distcp"
    trained = json.loads(last.read_text())
    skipped = set(range(1, 1001)) - set(trained)
    assert trained == sorted(set(trained))
    assert 250 in skipped
    assert skipped <= set(range(201, 251))
