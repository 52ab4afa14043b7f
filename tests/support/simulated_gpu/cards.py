"""The GPUs that can be simulated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    gb: float
    shared_memory_kb: int
    """What one block of threads may use."""

    @property
    def is_ampere_or_later(self):
        """Those have bf16 and flash attention."""
        return self.capability >= (8, 0)

    @property
    def has_grouped_products(self):
        """Without them, torch's `_grouped_mm` reads its offsets on the host."""
        return self.capability[0] in (9, 10)


CARDS = {
    "h100": Card("simulated H100", (9, 0), gb=85.0, shared_memory_kb=227),
    "a100": Card("simulated A100", (8, 0), gb=85.0, shared_memory_kb=163),
    "l4": Card("simulated L4", (8, 9), gb=23.6, shared_memory_kb=99),
    "t4": Card("simulated T4", (7, 5), gb=15.6, shared_memory_kb=64),
}
