"""Imports what a run would import as it goes, so that a process forked from this one starts at once."""

import atexit
import gc
import importlib

MODULES = [
    "accelerate.commands.launch",
    "hydra",
    "matplotlib.backends.backend_svg",
    "matplotlib.figure",
    "peft",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
    "rlhf.cli.main",
    "rlhf.commands.train",
]

gc.disable()
for module in MODULES:
    importlib.import_module(module)
gc.freeze()  # Every run ends with a collection, which would otherwise walk all of torch.
gc.enable()
atexit.register(gc.unfreeze)  # Or Triton reports its frozen objects as leaks.
