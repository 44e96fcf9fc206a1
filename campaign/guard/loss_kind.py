"""What kind of loss this is, from its first readings."""

from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

_FIRST_READINGS = 30
_NEAR_ZERO = 0.01


@dataclass
class LossKind:
    """Tells a loss that should fall from a policy's, which hovers around zero and is judged by its size."""

    opening: list[float] = field(default_factory=list)
    hovers: bool = False  # around zero, as a policy gradient's loss does
    negligible: float = 0.0  # a change too small to matter, however far the loss has converged

    def add(self, loss: float) -> None:
        if len(self.opening) >= _FIRST_READINGS:
            return
        self.opening.append(loss)
        start = median([abs(value) for value in self.opening[:3]])
        signs = [value > 0 for value in self.opening if value]
        crossings = sum(a != b for a, b in pairwise(signs))
        # A loss that falls through zero also crosses it, but starts far from where it does so.
        alike = start < 10 * median([abs(value) for value in self.opening[-9:]])
        # With one update per batch, GRPO's loss is only its KL term: it starts at zero and grows.
        from_zero = start < _NEAR_ZERO * (10 if abs(self.opening[0]) < _NEAR_ZERO else 1)
        self.hovers = from_zero or (crossings >= 2 and (alike or self.hovers))
        self.negligible = min(0.02 * start, 0.05)
