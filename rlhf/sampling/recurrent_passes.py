"""What a hybrid model's convolutions and scans do in the engine's two kinds of pass."""

from collections.abc import Callable
from itertools import count

from torch import Tensor

from rlhf.kernels.recurrence import Branch, Tree, recur
from rlhf.kernels.states import States
from rlhf.kernels.transfer import to_device
from rlhf.kernels.types import Recur, Recurrence
from rlhf.sampling.engine.scheduler import Prefill


def numbered(compute: Callable[[int, Recurrence], Tensor]) -> Recur:
    """For one pass. A call's state is known by how many calls came before it."""
    numbers = count()
    return lambda call: compute(next(numbers), call)


class StatePrefill:
    """Takes each prefill from the state in its source slot, and leaves the result in its target."""

    def __init__(self, states: States, prefills: list[Prefill]) -> None:
        self.states = states
        writers: dict[int, int] = {}  # The latest prefill of this pass to write each slot.
        segments, sources = [], []
        for index, prefill in enumerate(prefills):
            parent = writers.get(prefill.source)
            segments.append(Branch(len(prefill.tokens), parent))
            if parent is None:
                sources.append(prefill.source)
            writers[prefill.target] = index
        self.tree = Tree(segments, states.device)
        self.sources = to_device(sources, states.device)
        self.targets, self.writers = to_device(list(writers.items()), states.device).T

    def __call__(self, number: int, call: Recurrence) -> Tensor:
        states = self.states.tensors[number]
        outputs, last_states = recur(self.tree, call, states.index_select(0, self.sources))
        assert last_states is not None
        states.index_copy_(0, self.targets, last_states.index_select(0, self.writers))
        return outputs
