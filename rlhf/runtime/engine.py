"""The device, the precision and the way in which models are spread over processes."""

import os
import warnings
from collections.abc import Iterable

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import disable_fsdp_ram_efficient_loading, parse_flag_from_env, patch_environment
from torch import nn

from rlhf.config.schema import ComputeConfig
from rlhf.errors import UserError
from rlhf.runtime.processes import Processes, wants_cpu

CPU_MICRO_BATCH_TOKENS = 1664
GPU_MICRO_BATCH_TOKENS = 8192


class Runtime:
    def __init__(self, config: ComputeConfig) -> None:
        if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
            raise UserError("Accelerate's config asks for DeepSpeed, which is not supported. Use train.sharding=fsdp2.")
        self.processes = Processes()
        launched_with_fsdp = parse_flag_from_env("ACCELERATE_USE_FSDP")
        wants_sharding = launched_with_fsdp if config.sharding == "auto" else config.sharding == "fsdp2"
        self.sharded = wants_sharding and self.processes.count > 1
        if launched_with_fsdp:  # On by default, it has transformers load weights on one rank only.
            disable_fsdp_ram_efficient_loading()

        # Accelerate's own FSDP plugin becomes DDP on a CPU, and its precision is fixed once per process. Both are
        # applied here instead, in the same way on every device, so that the tested path is the shipped one.
        ddp = DistributedDataParallelKwargs(
            find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        with patch_environment(accelerate_use_fsdp="false", accelerate_mixed_precision="no"):
            self.accelerator = Accelerator(cpu=wants_cpu(), kwargs_handlers=[ddp])
        # Accelerate numbers CPU devices by rank, which tensors do not keep.
        self.device = torch.device("cpu") if self.accelerator.device.type == "cpu" else self.accelerator.device

        self.dtype = _compute_dtype(config.precision, self.device)
        default_tokens = GPU_MICRO_BATCH_TOKENS if self.device.type == "cuda" else CPU_MICRO_BATCH_TOKENS
        self.micro_batch_tokens = config.micro_batch_tokens or default_tokens
        self.recomputes_mlp = False  # The plan of memory may change this and the micro-batch.
        self.offload_frozen = config.offload_frozen and self.device.type != "cpu"

    def compiles(self, setting: bool | None) -> bool:
        """What `model.compile` comes to. Left at null, a CUDA GPU compiles and no other device does."""
        return self.device.type == "cuda" if setting is None else setting

    def distribute(self, module: nn.Module, layers: Iterable[nn.Module]) -> nn.Module:
        """What to call so that a backward pass averages gradients over the processes."""
        if self.sharded:
            self.shard(module, layers)
            return module
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate has no other switch.
            return self.accelerator.prepare_model(module).eval()

    def shard(self, module: nn.Module, layers: Iterable[nn.Module], *, offload: bool = False) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

        mesh = init_device_mesh(self.device.type, (self.processes.count,))
        for unit in (*layers, module):
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=True,
                mp_policy=MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
                offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy(),
            )


def _compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and device.type == "cuda" and not has_bf16:
        raise UserError("train.precision: this GPU has no bf16. Use train.precision=fp32.")
    if precision == "auto":
        return torch.bfloat16 if has_bf16 or os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16" else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
