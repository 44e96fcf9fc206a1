import pytest

from campaign.spec.changes import alters_allocation, alters_result, describe_changes

FILE = """
    stages:
      pretrain: {recipe: pretrain}
      sft: {recipe: sft, with: {lr: 0.002}, inputs: {model: pretrain}}
    """


@pytest.mark.parametrize(
    ("override", "lines", "result", "allocation"),
    [
        ("sft.with.lr=2e-3", [], False, False),
        ("sft.with.lr=1e-5", ["with.lr: 0.002 -> 1e-05"], True, False),
        ("sft.env.A=b", ["env.A: (unset) -> b"], True, False),
        (
            "sft.inputs.model=pretrain@50",
            ["inputs.model: pretrain.hf (hf-checkpoint) -> pretrain@50 (dcp-checkpoint)"],
            True,
            False,
        ),
        ("sft.walltime=90m", ["walltime: 1h -> 1h30m"], False, True),
        ("sft.spares=1", ["spares: 0 -> 1"], False, True),
        ("sft.watchdog.step=off", ["watchdog.step: (unset) -> off"], False, False),
        ("site=slurm", ["site: local -> slurm"], False, True),
        ("site.account=X", ["site.account: (unset) -> X"], False, True),
    ],
)
def test_changes(load, override, lines, result, allocation):
    old, new = load(FILE).stages["sft"], load(FILE, override).stages["sft"]
    assert describe_changes(old, new) == lines
    assert (alters_result(old, new), alters_allocation(old, new)) == (result, allocation)
