"""Dynamic loss scaling, without which fp16 rounds small gradients to zero.

torch's GradScaler drops each update that overflows, and a run here may have only a few dozen.
"""

from dataclasses import dataclass

# All are powers of two, so scaling and unscaling round nothing.
FIRST_SCALE = 2.0**16
LOWEST_SCALE = 2.0**-8
HIGHEST_SCALE = 2.0**24
BACKOFF = 4
UPDATES_BEFORE_DOUBLING = 100


@dataclass(frozen=True)
class LossScale:
    value: float = FIRST_SCALE
    updates: int = 0
    """Since the value last changed."""

    def after_overflow(self) -> "LossScale | None":
        """None once a lower scale is past helping."""
        return LossScale(self.value / BACKOFF) if self.value > LOWEST_SCALE else None

    def after_update(self) -> "LossScale":
        if self.updates + 1 < UPDATES_BEFORE_DOUBLING:
            return LossScale(self.value, self.updates + 1)
        return LossScale(min(self.value * 2, HIGHEST_SCALE))
