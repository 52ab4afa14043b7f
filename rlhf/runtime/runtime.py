"""The device, the precision and the way in which models are spread over processes."""

import logging
from contextlib import AbstractContextManager, nullcontext

import torch
from accelerate.utils import disable_fsdp_ram_efficient_loading, parse_flag_from_env

from rlhf.config.schema.train import ComputeConfig
from rlhf.runtime.device import choose_device, require_device, warn_of_unused_gpu
from rlhf.runtime.distributed import launcher
from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.precision import DTYPES, choose_dtype, tf32_products

logger = logging.getLogger(__name__)

CPU_MICRO_BATCH_TOKENS = 1664
GPU_MICRO_BATCH_TOKENS = 8192


class Runtime:
    def __init__(self, config: ComputeConfig, processes: Processes | None = None) -> None:
        """`processes` are those that share the models, if not all the launched ones do."""
        require_device(config.device)
        self.processes = processes or Processes(config.device)
        wants_sharding = launcher.asks_to_shard() if config.sharding == "auto" else config.sharding == "fsdp2"
        self.sharded = wants_sharding and self.processes.count > 1
        if parse_flag_from_env("ACCELERATE_USE_FSDP"):  # By default transformers would load weights on one rank only.
            disable_fsdp_ram_efficient_loading()

        self.device = choose_device(config.device, self.processes)
        if self.processes.is_main:
            warn_of_unused_gpu(config.device, self.device)
        self.dtype = choose_dtype(config.precision, self.device)
        default_tokens = GPU_MICRO_BATCH_TOKENS if self.device.type == "cuda" else CPU_MICRO_BATCH_TOKENS
        self.micro_batch_tokens = config.micro_batch_tokens or default_tokens
        self.user_set_micro_batch = config.micro_batch_tokens is not None
        # The plan of memory may change the micro-batch, and these.
        self.offload_frozen = bool(config.offload_frozen) and self.device.type != "cpu"
        self.offload_optimizer = False
        self.checkpoints_layers = False
        self.recomputes_mlp = False

    @property
    def precision(self) -> str:
        """`fp32`, `bf16` or `fp16`."""
        return next(name for name, dtype in DTYPES.items() if dtype == self.dtype)

    @property
    def is_exact(self) -> bool:
        """Whether products are in true float32. A CUDA GPU's are in TF32."""
        return self.dtype == torch.float32 and self.device.type != "cuda"

    def announce(self, sampler: str | None = None) -> None:
        """The line at the start that says what runs."""
        card = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        sampling = f", sampler: {sampler}" if sampler else ""
        logger.info("Device: %s%s, precision: %s%s.", self.device.type, card, self.precision, sampling)

    def tf32(self) -> AbstractContextManager[None]:
        """Enter it once the models have loaded: their proofs need true float32."""
        return tf32_products() if (self.device.type, self.dtype) == ("cuda", torch.float32) else nullcontext()

    def compiles(self, setting: bool | None) -> bool:
        """What `model.compile` comes to. Left at null, a CUDA GPU compiles, and any device if Accelerate says so."""
        return (self.device.type == "cuda" or launcher.asks_to_compile()) if setting is None else setting

    def checkpoints(self, setting: bool | None) -> bool | None:
        """What `train.activation_checkpointing` comes to. None leaves it to the plan of memory."""
        return True if setting is None and launcher.asks_to_checkpoint() else setting
