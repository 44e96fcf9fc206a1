"""The contract suite that every scheduler has to pass, for its author's own tests. It needs pytest."""

import pytest

pytest.register_assert_rewrite("campaign.testing.contract", "campaign.testing.harness")

from campaign.testing.contract import SchedulerContract  # noqa: E402
from campaign.testing.harness import SchedulerHarness  # noqa: E402

__all__ = ["SchedulerContract", "SchedulerHarness"]
