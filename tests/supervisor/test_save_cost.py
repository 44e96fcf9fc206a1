"""A save's cost reaches the job once, whether the trainer reports it, logs it in words, or does both."""

import pytest

REPORT = """
from campaign.node.trainer.link import report
report(dict(kind="hello", name="toy", can=[]))
report(dict(kind="saved", step=5, stall={0}))
"""
LOG = "print('saved step-5 in 3.00 s; training stalled {0:.3f} s')"


@pytest.mark.parametrize("ways", [[REPORT], [LOG], [REPORT, LOG]])
def test_each_save_counts_once(rig, ways):
    rig.write(train="\n".join(way.format(stall) for stall in (0.25, 1.5) for way in ways))
    assert rig.run("python train.py").exit_code == 0
    assert rig.hooks.stalls == [0.25, 1.5]
