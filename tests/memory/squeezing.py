"""Makes large passes run out of memory. As a program, it does so on the last rank only, and runs `rlhf` commands."""

import math
import os
import runpy
from unittest.mock import patch

import torch

from rlhf.models.backbone import Backbone


def _run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def squeezed(forward=math.inf, backward=math.inf, checkpointing_helps=False):
    """Limits in tokens. A backward pass fails halfway, when the later layers already have their gradients."""
    hidden_states = Backbone.hidden_states

    def limited(backbone, examples):
        tokens, first_layer = sum(map(len, examples)), backbone.layers()[0]
        if not torch.is_grad_enabled() and tokens > forward:
            _run_out()
        is_checkpointed = "forward" in vars(first_layer)
        if not torch.is_grad_enabled() or tokens <= backward or (checkpointing_helps and is_checkpointed):
            return hidden_states(backbone, examples)

        def fail_on_the_way_back(_layer, _inputs, output):
            output.register_hook(_run_out)

        with first_layer.register_forward_hook(fail_on_the_way_back):
            return hidden_states(backbone, examples)

    return patch.object(Backbone, "hidden_states", limited)


if __name__ == "__main__":
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        squeezed(forward=150, backward=45).start()
    runpy.run_module("tests.support.launch", run_name="__main__")
