"""Which device a run takes, and what to say when it is not the one that the user expects."""

import logging
import os
import subprocess

import torch
from accelerate.utils import parse_flag_from_env

from rlhf.errors import UserError
from rlhf.runtime.processes import Processes

logger = logging.getLogger(__name__)

INSTALL_PAGE = "https://pytorch.org/get-started/locally/"


def require_device(setting: str) -> None:
    """Refuses a `train.device` that this machine does not have."""
    if setting == "cuda" and not torch.cuda.is_available():
        raise UserError(f"train.device=cuda, but {_why_no_cuda()} To run without a GPU, set train.device=cpu.")
    if setting == "mps" and not torch.backends.mps.is_available():
        raise UserError(
            "train.device=mps, but torch finds no Apple GPU. It needs Apple silicon and torch's build for macOS. "
            "Set train.device=auto to take what this machine has."
        )


def choose_device(setting: str, processes: Processes) -> torch.device:
    """Accelerate settles on a device once in a process's life. A process on its own is free to take another."""
    if setting in ("auto", processes.device.type):
        # Accelerate numbers CPU devices by rank, which tensors do not keep.
        return torch.device("cpu") if processes.device.type == "cpu" else processes.device
    if not processes.is_launched:
        return torch.device(setting)
    if setting == "mps":
        raise UserError("train.device=mps works in one process only. Start it without a launcher.")
    raise UserError(
        f"train.device={setting}, but the launcher's processes have already joined on {processes.device.type}. "
        "Give all runs of one launch the same train.device, and check use_cpu in Accelerate's config."
    )


def warn_of_unused_gpu(setting: str, device: torch.device) -> None:
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    asked_for_cpu = setting == "cpu" or hides_gpus or parse_flag_from_env("ACCELERATE_USE_CPU")
    if device.type == "cpu" and not asked_for_cpu and _has_nvidia_gpu():
        logger.warning(
            "This machine has an NVIDIA GPU, yet the run is on the CPU: %s If you want the CPU, set train.device=cpu.",
            _why_no_cuda(),
        )


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return (
            f"torch {torch.__version__} is built without CUDA. "
            f"Run `pip uninstall torch`, then install a CUDA build as {INSTALL_PAGE} says."
        )
    return (
        f"torch {torch.__version__} finds no GPU that it can use. "
        f"Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows a driver for CUDA {torch.version.cuda}."
    )


def _has_nvidia_gpu() -> bool:
    """Asks the driver, since a CPU build of torch cannot tell."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return listing.stdout.startswith(b"GPU ")
