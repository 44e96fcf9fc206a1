"""torchtitan's folders: its two backends, its exports, and what a kill leaves of each."""

import pickle

import pytest

from campaign.frameworks.torchtitan import layout
from tests.support.layouts import scan

WEIGHTS = ["tok_embeddings.weight", "layers.0.attention.wo.weight"]
HF_SHARD = "model-00001-of-00001.safetensors"


def dcp(*keys):
    return {"__0_0.distcp": b"x", ".metadata": pickle.dumps(dict.fromkeys(keys))}


def named(*names):
    return dict.fromkeys(names, b"x")


def judged(root, files, step=10):
    folder = root / f"checkpoint/step-{step}"
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    [found] = scan(root)
    return found.flaw, found.model_only


CASES = {
    "full": (dcp(*WEIGHTS, "train_state.step"), None, False),
    "the last step's": (dcp(*WEIGHTS), None, True),
    "another trainer's weights": (dcp(*(f"model.{key}" for key in WEIGHTS)), None, False),
    "torn": (named("__0_0.distcp", ".metadata.tmp"), "it has no .metadata", False),
    "just begun": ({}, "it is empty", False),
    "new backend": (named("metadata.pkl", "model_0.pt", "optimizer_0.pt"), None, False),
    "new backend's last": (named("metadata.pkl", "model_0.pt", "model_1.pt"), None, True),
    "hf": (named("model.safetensors.index.json", HF_SHARD, "sharded/metadata.pkl"), None, True),
    "torn hf": (named("sharded/metadata.pkl", HF_SHARD), "it has no model.safetensors.index.json", False),
}


@pytest.mark.parametrize(("files", "flaw", "model_only"), CASES.values(), ids=CASES)
def test_whole_torn_and_model_only_saves_are_told_apart(tmp_path, files, flaw, model_only):
    assert judged(tmp_path, files) == (flaw, model_only)


def test_a_seed_checkpoint_can_be_resumed_from(tmp_path):
    assert judged(tmp_path, dcp(*WEIGHTS), step=0) == (None, False)


def test_a_key_is_found_across_two_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_CHUNK_BYTES", 7)
    assert judged(tmp_path, dcp(*WEIGHTS, "optimizer.state.norm.weight.step")) == (None, False)
