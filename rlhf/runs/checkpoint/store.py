"""One checkpoint on disk: whole tensors in safetensors files, JSON beside them, and a checksum of each file.

Tensors are stored unsharded, so any number of processes can go on from it. Nothing in it is pickled.
"""

import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlhf.errors import TrainingError, UserError
from rlhf.runs import atomic
from rlhf.runs.checkpoint.manifest import CheckpointState, read_state, write_state
from rlhf.runs.folder import RunFolder, find_checkpoint
from rlhf.runs.migrations import upgrade_weights
from rlhf.runtime.distributed.parallel import placed_like, whole
from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.optimizer import Learner
from rlhf.runtime.precision import add_dither
from rlhf.types import Record

NamedTensors = list[tuple[str, Tensor]]

FILE_BYTES = 2**31  # The most that the writing process holds at once.
FEWEST_SHARDED_FILES = 8  # So that this is a small part of a small model too.


def save(folder: Path, learners: Mapping[str, Learner], state: CheckpointState, processes: Processes) -> None:
    """Every process must call this. The main one writes."""
    parts: dict[str, NamedTensors] = {}
    for role, learner in learners.items():
        parts[f"{role}-weights"] = list(learner.parameters.items())
        parts[f"{role}-optimizer"] = list(_optimizer_state(learner))
    states = {role: learner.state() for role, learner in learners.items()}
    with ExitStack() as stack:
        for learner in learners.values():
            stack.enter_context(learner.exact_weights())
        _write(folder, parts, {**state, "learners": states}, processes, run=folder.parent.parent)


def save_weights(folder: Path, learner: Learner, state: CheckpointState, processes: Processes) -> None:
    """The same for a checkpoint that `rlhf export` and `rlhf eval` can read, but that no run can go on from."""
    with learner.exact_weights():
        _write(folder, {"model-weights": list(learner.parameters.items())}, state, processes, run=folder.parent)


def _write(
    folder: Path, parts: Mapping[str, NamedTensors], state: CheckpointState, processes: Processes, run: Path
) -> None:
    files = _files(parts, state.get("sharded", False))

    def write() -> None:
        try:
            with atomic.new_folder(folder) as partial:
                for name, tensors in files:
                    save_file(tensors, partial / name)
                write_state(partial, state)
        except (OSError, SafetensorError) as error:
            for _ in files:  # The other processes are still gathering shards with this one.
                pass
            raise TrainingError(
                f"Could not write {folder}: {error}. Earlier checkpoints are intact. If the disk is full, make room, "
                f"then go on with `rlhf resume {run}`."
            ) from error

    if not processes.is_main:
        for _, tensor in chain.from_iterable(parts.values()):
            whole(tensor)
    processes.on_main(write)


def read_checkpoint(source: Path) -> tuple[dict[str, Tensor], CheckpointState]:
    """The trained model's weights and the state, of a checkpoint or of a run's newest one."""
    folder = find_checkpoint(source)
    return dict(read_tensors(folder, "model-weights")), read_state(folder)


def restore(folder: Path, learners: Mapping[str, Learner], states: Record, processes: Processes) -> None:
    """Every process must call this. `states` are the learners' own, from the checkpoint's state."""
    for role, learner in learners.items():
        if role not in states:  # A fork's new critic.
            continue
        learner.load_state(states[role])
        restore_weights(folder, role, learner, processes)
        for name, tensor in upgrade_weights(_read_together(folder, f"{role}-optimizer", processes), learner.parameters):
            owner, _, part = name.rpartition(":")
            weight = learner.parameters[owner]
            value: Tensor | float
            if tensor.dim():
                value = placed_like(tensor, weight)
            else:  # A count: torch's optimiser keeps it as a float tensor, the 8-bit one as an int.
                value = tensor.to(weight.device, copy=True) if tensor.is_floating_point() else tensor.item()
            learner.load_optimizer_state(weight, part, value)


def restore_weights(folder: Path, role: str, learner: Learner, processes: Processes) -> None:
    """Every process must call this."""
    missing = set(learner.parameters)
    for name, tensor in upgrade_weights(_read_together(folder, f"{role}-weights", processes), learner.parameters):
        weight = learner.parameters.get(name)
        if weight is None or weight.shape != tensor.shape:
            raise UserError(
                f"{folder} has a weight {name} that the {role} does not. Restore the model it started from. "
                "If that has not changed, use `rlhf export` on this run, and start a new one from the result."
            )
        with torch.no_grad():
            weight.copy_(placed_like(tensor, weight))
        add_dither(weight, learner.runtime.dtype)
        missing.remove(name)
    if missing:
        raise UserError(f"{folder} lacks the {role}'s weight {min(missing)}. Restore the model it started from.")


def read_tensors(folder: Path, stem: str) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob(f"{stem}-*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                yield name, file.get_tensor(name)


def _read_together(folder: Path, stem: str, processes: Processes) -> Iterator[tuple[str, Tensor]]:
    """The main process reads, and sends the others one tensor at a time. So they need not see the run's folder."""
    if processes.count == 1:
        yield from read_tensors(folder, stem)
        return
    stored = dict(read_tensors(folder, stem)) if processes.is_main else {}  # Mapped, so this reads nothing yet.
    for name, shape, dtype in processes.broadcast([(name, one.shape, one.dtype) for name, one in stored.items()]):
        tensor = torch.empty(shape, dtype=dtype, device=processes.device)
        if processes.is_main:
            tensor.copy_(stored.pop(name))
        torch.distributed.broadcast(tensor, group=processes.group, group_src=0)
        yield name, tensor


def _files(parts: Mapping[str, NamedTensors], is_sharded: bool) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each file's tensors are dropped before the next one's are gathered."""
    for stem, named in parts.items():
        limit = FILE_BYTES
        if is_sharded:
            limit = min(limit, sum(tensor.nbytes for _, tensor in named) // FEWEST_SHARDED_FILES)
        tensors: dict[str, Tensor] = {}
        number = size = 0
        for name, tensor in named:
            if size > limit:
                yield f"{stem}-{number:03}.safetensors", tensors
                tensors.clear()
                number, size = number + 1, 0
            tensors[name] = whole(tensor).cpu().contiguous()
            size += tensors[name].nbytes
        yield f"{stem}-{number:03}.safetensors", tensors
        tensors.clear()


def _optimizer_state(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    for name, weight in learner.parameters.items():
        for part, value in sorted(learner.optimizer.state.get(weight, {}).items()):
            # The 8-bit optimiser shares its quantisation table between weights, and safetensors refuses shared memory.
            yield f"{name}:{part}", value.clone() if part.startswith("qmap") else torch.as_tensor(value)


def rescue(folder: RunFolder, learner: Learner, state: CheckpointState, processes: Processes) -> str:
    """Keeps the weights when a checkpoint or the model cannot be written, in a place that may be on another disk.

    Every process must call this. Returns what to tell the user.
    """
    places = processes.on_main(lambda: [folder.path, Path.home(), Path(tempfile.gettempdir())])
    name = processes.broadcast(f"rlhf-rescued-{uuid.uuid4().hex[:8]}")
    for place in places:
        target = place / name
        with suppress(TrainingError):
            save_weights(target, learner, {**state, "directory": str(Path.cwd())}, processes)
            return f"The trained weights are safe in {target}. `rlhf export {target} OUTPUT` makes the model from them."
    return f"The trained weights could not be kept in any of {', '.join(map(str, places))} either."
