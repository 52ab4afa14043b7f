"""The last step that wandb has of a run. It cannot delete a point, so a resumed run must know where to go on."""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from rlhf.runs import atomic
from rlhf.runs.folder import RunFolder
from rlhf.runs.records import read_object
from rlhf.types import Record

# An offline run's file is a LevelDB log: blocks, and in them the pieces of records, each behind a header.
BLOCK_BYTES, HEADER_BYTES = 32768, 7
LAST_PIECES = (1, 4)


class WandbProgress:
    def __init__(self, folder: RunFolder, steps_done: int) -> None:
        self._folder = folder
        note = read_object(folder.wandb_progress_file)
        has_begun = folder.wandb.exists()  # The note is not flushed, so a power failure may take it.
        self.last_step: int = note.get("sent", steps_done if has_begun else -1)
        if note.get("file") and (file := folder.path / note["file"]).exists():
            # A kill loses the last steps that were sent, which were still in wandb's buffer.
            self.last_step = max([note["before"], *_steps_in(file)])
        self._note: Record = {"sent": self.last_step, "before": self.last_step, "file": "", "id": note.get("id")}

    def run_id(self, wanted: str) -> str:
        """The id that the run first had in wandb, so that it goes on there."""
        self._note["id"] = self._note["id"] or wanted
        return self._note["id"]

    def begin(self, offline_file: Path | None) -> None:
        if offline_file:
            self._note["file"] = os.path.relpath(offline_file.resolve(), self._folder.path.resolve())
        self.add(self.last_step)

    def add(self, step: int) -> None:
        self.last_step = self._note["sent"] = max(self.last_step, step)
        atomic.write_text(self._folder.wandb_progress_file, json.dumps(self._note), durable=False)


def _steps_in(file: Path) -> Iterator[int]:
    from wandb.proto.wandb_internal_pb2 import Record as WandbRecord

    for record in _whole_records(file.read_bytes()):
        for item in WandbRecord.FromString(record).history.item:
            if (item.key or ".".join(item.nested_key)) == "step":
                yield json.loads(item.value_json)


def _whole_records(data: bytes) -> Iterator[bytes]:
    """The file itself starts with a header too. A record that it ends inside is left out."""
    position, record = HEADER_BYTES, b""
    while True:
        if (room := -position % BLOCK_BYTES) < HEADER_BYTES:
            position += room
        start = position + HEADER_BYTES
        if start > len(data):
            return
        _checksum, length, kind = struct.unpack_from("<IHB", data, position)
        position = start + length
        record += data[start:position]
        if kind in LAST_PIECES and position <= len(data):
            yield record
            record = b""
