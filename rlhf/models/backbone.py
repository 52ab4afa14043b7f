"""A transformers model run on examples, packed into one row or padded, and spread over the processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.kernels.recurrence import FastScan
from rlhf.kernels.types import AttentionCall, AttentionShape, Recur, Recurrence
from rlhf.models.layers import rebuild_cheap_activations
from rlhf.models.packed.attention import IMPLEMENTATION, AttentionKernel
from rlhf.models.packed.batching import Example, MicroBatch, max_packable_length, plan_micro_batches
from rlhf.models.packed.layout import Layout
from rlhf.models.packed.recurrence import packed_recur
from rlhf.runtime.out_of_memory import run_passes
from rlhf.runtime.precision import widened
from rlhf.runtime.runtime import Runtime

MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn")


class Backbone(nn.Module):
    """Subclasses run body and head inside one `forward`, which is what lets DDP and FSDP2 see every gradient."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.eval()  # Dropout stays off for good: with it, the first ratio would not be 1.
        self.device = torch.device("cpu")
        self.compute_dtype = torch.float32
        self.max_packable_length = max_packable_length(model.config)
        self.attention_kernel: AttentionKernel | None = None
        """None on the plain path, where the model uses transformers' own attention."""
        self.attention_calls: list[AttentionCall] = []
        """On the fast path, what each layer asks of attention. The tensors have only shapes."""
        self.recurrences: list[Recurrence] = []
        """Likewise, the convolutions and scans of a hybrid model, in the order of their calls."""
        self.fast_scan: FastScan | None = None
        self.is_causal = False
        self.is_compiled = False
        self.awaits_sharding = False
        """Until then its matrices may still be in their files, and in whatever dtype they have there."""
        self._plain_implementation: str = model.config._attn_implementation

    def __call__(self, *args: object, **kwargs: object) -> Any:
        with self.runnable():
            return super().__call__(*args, **kwargs)

    def runnable(self) -> AbstractContextManager[None]:
        """A model that awaits sharding can make a pass without gradients inside this."""
        return self.in_float32() if self.awaits_sharding else nullcontext()

    def in_float32(self) -> AbstractContextManager[None]:
        """For a proof, where 16-bit rounding would hide a real fault."""
        return widened(self, self.layers())

    @property
    def text_config(self) -> PreTrainedConfig:
        return self.model.config.get_text_config()

    @property
    def uses_packing(self) -> bool:
        """True on the fast path: a micro-batch is one row of tokens, with no padding and each shared prompt once."""
        return self.attention_kernel is not None

    def use_attention(self, kernel: AttentionKernel | None) -> None:
        """None is the plain path."""
        self.attention_kernel = kernel
        self.model.config._attn_implementation = IMPLEMENTATION if kernel else self._plain_implementation

    def distinct_attention_calls(self) -> list[AttentionCall]:
        """One for each shape, window and soft cap among the layers."""
        by_kind = {(AttentionShape.of(call), call.window, call.softcap): call for call in self.attention_calls}
        return list(by_kind.values())

    def layers(self) -> list[nn.Module]:
        """The repeated blocks: the units of sharding and of activation checkpointing."""
        stacks = [module for module in self.model.base_model.modules() if isinstance(module, nn.ModuleList)]
        return list(max(stacks, key=count_weights, default=[]))

    def mlps(self) -> list[nn.Module]:
        return [child for layer in self.layers() for name, child in layer.named_children() if name in MLP_NAMES]

    def autocast(self) -> AbstractContextManager[object]:
        if self.compute_dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.compute_dtype, cache_enabled=False)

    def hidden_states(self, examples: Sequence[Example]) -> Tensor:
        """[read positions, hidden], one example after another."""
        if self.attention_kernel is None:
            return self.read_padded(self.model.base_model, examples)
        layout = Layout(examples, self.device)
        recur = partial(packed_recur, layout, self.fast_scan) if self.recurrences else None
        # The compiler makes its own choice of what to keep.
        with nullcontext() if self.is_compiled else rebuild_cheap_activations():
            hidden = self.run_flat(layout.ids, layout.positions, partial(self.attention_kernel, layout), recur)
        return hidden.index_select(0, layout.read)

    def run_flat(
        self, ids: Tensor, positions: Tensor, attend: Callable[[AttentionCall], Tensor], recur: Recur | None = None
    ) -> Tensor:
        """[tokens, hidden] for one row of tokens, where `attend` and `recur` decide what each one sees."""
        ours = {"rlhf_attend": attend, "rlhf_recur": recur} if recur else {"rlhf_attend": attend}
        body = self.model.base_model
        with self.autocast():
            outputs = body(input_ids=ids[None], position_ids=positions[None], use_cache=False, **ours)
        last_hidden_state = outputs[0]
        return last_hidden_state[0]

    def run_padded(self, module: nn.Module, examples: Sequence[Example]) -> Tensor:
        """The module's first output. Padding is on the right, where no real token's position or state depends on it."""
        rows = [torch.tensor([*example.prompt.ids, *example.rest]) for example in examples]
        pad_id = getattr(self.text_config, "pad_token_id", None) or 0
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=max(pad_id, 0))
        lengths = torch.tensor([len(row) for row in rows])
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        if self.is_causal:  # It needs no mask, and some models take any padding to be on the left.
            mask = torch.ones_like(mask)
        inputs = {"input_ids": ids.to(self.device), "attention_mask": mask.long().to(self.device)}
        options = {"use_cache": False} if getattr(self.text_config, "use_cache", False) else {}  # Encoders have none.
        with self.autocast():
            return module(**inputs, **options)[0]

    def read_padded(self, module: nn.Module, examples: Sequence[Example]) -> Tensor:
        """`run_padded` at the positions that the examples read."""
        rows = [row for row, example in enumerate(examples) for _ in example.read]
        columns = [position for example in examples for position in example.read]
        return self.run_padded(module, examples)[rows, columns]


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def local_micro_batches(
    backbone: Backbone, examples: Sequence[Example], runtime: Runtime, together: int | Sequence[int] = 1
) -> list[MicroBatch]:
    """This process's share of examples that all processes hold."""
    plans = plan_micro_batches(
        examples,
        runtime.micro_batch_tokens,
        packed=backbone.uses_packing,
        processes=runtime.processes.count,
        together=together,
        alone_past=backbone.max_packable_length,
    )
    return plans[runtime.processes.rank]


@torch.no_grad()
def infer(backbone: Backbone, examples: Sequence[Example], runtime: Runtime) -> list[Tensor]:
    """Each example's output, on the CPU. Every process calls this with the same examples and gets all results."""
    results: dict[int, np.ndarray] = {}

    def forward(batch: MicroBatch) -> Tensor:
        return backbone([examples[index] for index in batch.indices])

    cut = partial(local_micro_batches, backbone, examples, runtime)
    with on_device(backbone, runtime):
        # All passes are queued before any result is fetched, so a GPU does not wait for the host between them.
        outputs = run_passes(cut, forward, runtime, name="a forward pass")
    for batch, output in outputs:
        if batch.filler:
            continue
        lengths = [len(examples[index].read) for index in batch.indices]
        for index, part in zip(batch.indices, output.cpu().split(lengths), strict=True):
            results[index] = part.numpy()
    for share in runtime.processes.gather(results):
        results |= share
    return [torch.from_numpy(results[index]) for index in range(len(examples))]


@contextmanager
def on_device(backbone: Backbone, runtime: Runtime) -> Iterator[None]:
    """Brings a model that is offloaded to the CPU back for the while. FSDP2 does that itself."""
    offloaded = not runtime.sharded and next(backbone.parameters()).device.type != runtime.device.type
    try:
        if offloaded:
            backbone.to(runtime.device)
        yield
    finally:
        if offloaded:
            backbone.cpu()
