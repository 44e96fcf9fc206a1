"""Which attempt `explain` takes when none is named."""

import pytest

from campaign.report.explain import explain_attempt
from tests.report.staged import SWAPPED, WALLTIME


@pytest.mark.parametrize(("saves", "explained"), [([(90, 20)], 1), ([], 2)])
def test_a_walltime_hides_an_earlier_crash_only_if_it_saved_nothing(staged, saves, explained):
    staged.declare()
    staged.job(0, 0, left=100)
    staged.attempt(0, 40, SWAPPED, saves=[(30, 10)])
    staged.attempt(50, 100, WALLTIME, saves=saves, resumed_from=10)
    assert explain_attempt(staged.state, "train", None)["number"] == explained
