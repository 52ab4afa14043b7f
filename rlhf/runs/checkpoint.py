"""One checkpoint on disk: whole tensors in safetensors files, JSON beside them, and a checksum of each file.

Tensors are stored unsharded, so any number of processes can go on from it. Nothing in it is pickled.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlhf.errors import TrainingError, UserError
from rlhf.runs import atomic
from rlhf.runtime.learner import Learner
from rlhf.runtime.processes import Processes
from rlhf.runtime.tensors import placed_like, whole

FORMAT = 1
FILE_BYTES = 2**31  # The most that the writing process holds at once.


def save(folder: Path, learners: Mapping[str, Learner], state: dict[str, Any], processes: Processes) -> None:
    """Every process must call this. The main one writes."""
    files = _files(learners)

    def write() -> None:
        try:
            with atomic.new_folder(folder) as partial:
                for name, tensors in files:
                    save_file(tensors, partial / name)
                states = {name: learner.state() for name, learner in learners.items()}
                (partial / "state.json").write_text(json.dumps(state | {"learners": states}, indent=1))
                checksums = {file.name: _checksum(file) for file in sorted(partial.iterdir())}
                (partial / "manifest.json").write_text(json.dumps({"format": FORMAT, "crc32": checksums}, indent=1))
        except (OSError, SafetensorError) as error:
            for _ in files:  # The other processes are still gathering shards with this one.
                pass
            raise TrainingError(
                f"Could not write {folder}: {error}. Earlier checkpoints are intact. If the disk is full, make room, "
                f"then go on with `rlhf resume {folder.parent.parent}`."
            ) from error

    if not processes.is_main:
        for learner in learners.values():
            for _, tensor in (*learner.parameters.items(), *_optimizer_state(learner)):
                whole(tensor)
    processes.on_main(write)


def restore(folder: Path, learners: Mapping[str, Learner]) -> None:
    states = read_state(folder)["learners"]
    for role, learner in learners.items():
        learner.load_state(states[role])
        missing = set(learner.parameters)
        for name, tensor in read_tensors(folder, f"{role}-weights"):
            weight = learner.parameters.get(name)
            if weight is None or weight.shape != tensor.shape:
                raise UserError(
                    f"{folder} has a weight {name} that the {role} does not. Restore the model it started from."
                )
            with torch.no_grad():
                weight.copy_(placed_like(tensor, weight))
            missing.remove(name)
        if missing:
            raise UserError(f"{folder} lacks the {role}'s weight {min(missing)}. Restore the model it started from.")
        for name, tensor in read_tensors(folder, f"{role}-optimizer"):
            owner, _, part = name.rpartition(":")
            weight = learner.parameters[owner]
            value: Tensor | float
            if tensor.dim():
                value = placed_like(tensor, weight)
            else:  # A count: torch's optimiser keeps it as a float tensor, the 8-bit one as an int.
                value = tensor.to(weight.device, copy=True) if tensor.is_floating_point() else tensor.item()
            learner.optimizer.state[weight][part] = value


def read_state(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "state.json").read_text(encoding="utf-8"))


def read_tensors(folder: Path, stem: str) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob(f"{stem}-*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                yield name, file.get_tensor(name)


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    name = "manifest.json"
    try:
        manifest = json.loads((folder / name).read_text(encoding="utf-8"))
        if manifest["format"] > FORMAT:
            raise UserError(f"{folder} has format {manifest['format']}; this release reads up to {FORMAT}. Upgrade it.")
        for name, checksum in manifest["crc32"].items():
            if _checksum(folder / name) != checksum:
                return f"{name} does not match its checksum"
    except FileNotFoundError:
        return f"{name} is missing"
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{name} cannot be read"
    return None


def _files(learners: Mapping[str, Learner]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for role, learner in learners.items():
        for part, named in (("weights", learner.parameters.items()), ("optimizer", _optimizer_state(learner))):
            tensors: dict[str, Tensor] = {}
            number = size = 0
            for name, tensor in named:
                if size > FILE_BYTES:
                    yield f"{role}-{part}-{number:03}.safetensors", tensors
                    tensors, number, size = {}, number + 1, 0
                tensors[name] = whole(tensor).cpu().contiguous()
                size += tensors[name].nbytes
            yield f"{role}-{part}-{number:03}.safetensors", tensors


def _optimizer_state(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    for name, weight in learner.parameters.items():
        for part, value in sorted(learner.optimizer.state.get(weight, {}).items()):
            # The 8-bit optimiser shares its quantisation table between weights, and safetensors refuses shared memory.
            yield f"{name}:{part}", value.clone() if part.startswith("qmap") else torch.as_tensor(value)


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value
