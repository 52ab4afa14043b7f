"""Puts the simulated GPU's parts in place, for the rest of the process's life."""

import os
import sys

from tests.support.simulated_gpu.cards import CARDS

COMPILERS = {
    "aot": "aot_eager_decomp_partition",  # Inductor's tracing, decompositions and choice of what to keep.
    "inductor": "inductor",  # Its kernels too, in Triton's interpreter, which takes minutes.
    "none": None,
}


def install(card_name="h100", gb=None, compiler="aot"):
    """Call it before anything imports Triton or transformers, since they ask about the device only once."""
    os.environ["TRITON_INTERPRET"] = "1"
    for hides_gpus in ("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU"):
        os.environ.pop(hides_gpus, None)
    sys.modules["bitsandbytes"] = None  # It would load its own CUDA library.

    from tests.support.simulated_gpu import (
        attention,
        compiling,
        cuda_api,
        interpreter,
        interpreter_speed,
        nccl,
        operators,
    )
    from tests.support.simulated_gpu.native import library, state

    card = CARDS[card_name]
    state.devices = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    state.capacity = int((gb or card.gb) * 1e9)
    state.has_grouped_products = card.has_grouped_products
    library.install_device()
    operators.install(card, attention.kernels(card))
    attention.install()
    cuda_api.install(card)
    nccl.install()
    interpreter.install(card)
    interpreter_speed.install()
    compiling.install(COMPILERS[compiler])
