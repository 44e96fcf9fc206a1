"""The guard's settings on their own, without a campaign file."""

from collections.abc import Sequence

from campaign.spec.layers import apply_section_overrides
from campaign.spec.problems import Problems
from campaign.spec.section_keys import GuardKeys
from campaign.spec.stage import GuardSettings


def guard_settings(overrides: Sequence[str]) -> GuardSettings:
    """The defaults under overrides such as `patience=500` or `guard.rise=20%`."""
    problems = Problems()
    written = problems.validate(GuardKeys, apply_section_overrides("guard", overrides, problems))
    problems.check()
    assert written is not None
    return GuardSettings(**{name: getattr(written, name) for name in written.model_fields_set})
