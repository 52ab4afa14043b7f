"""From the `data` keys to training and evaluation examples, for any kind of run."""

import logging
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rlhf.config.schema.data import SourceConfig, Sources, SourcesConfig
from rlhf.data.loader import RowFormat, SourceLoader
from rlhf.data.mixture import SourceDataset, T
from rlhf.data.overlap import TrainedPrompts, leave_out_trained
from rlhf.data.sources import open_source
from rlhf.data.table import Table
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

EvalRows = Mapping[str, object]
"""Rows from Python that stand in for held-out sets, by the names in `SourcesConfig.held_out_sets`."""


def load_splits(
    data: SourcesConfig, row_format: RowFormat[T], rows: object = None, eval_rows: EvalRows | None = None
) -> tuple[list[SourceDataset[T]], list[SourceDataset[T]]]:
    """The training and the evaluation examples of each source. `rows` stands in for `data.train`."""
    sets = data.held_out_sets
    if data.holdout and sets:
        raise UserError("data.holdout and data.eval both give evaluation data. Set one of them to null.")
    loader_class = pkgutil.resolve_name(data.migration) if data.migration else SourceLoader
    loader: SourceLoader[T] = loader_class(data, row_format)
    train, held_out = [], []
    for source in _training_sources(data, rows):
        opened = open_source("data.train", source.path, source.config, source.split) if rows is None else rows
        examples = loader.load(source, opened, training=True)
        train.append(replace(examples, weight=source.weight))
        if isinstance(opened, Mapping) and source.eval_split and not sets and not data.holdout:
            if rows is None and source.eval_split not in opened:  # Only a slice was opened.
                opened = open_source("data.train", source.path, source.config, source.eval_split)
            held_out.append(loader.load(source, opened, training=False))
    for name, given in sets.items():
        own_rows = (eval_rows or {}).get(name)
        for source in _sources("data.eval", given if own_rows is None else name or "eval_data", data):
            opened = own_rows
            if opened is None:
                opened = open_source("data.eval", source.path, source.config, source.eval_split)
            held_out.append(replace(loader.load(source, opened, training=False), set_name=name))
    if data.holdout and train:
        train, held_out = loader.hold_out(train, data.holdout)
    if train and held_out:
        held_out = leave_out_trained(held_out, TrainedPrompts.of(train), keep=data.overlap == "keep")
    return train, held_out


def report_dropped(table: Table, reasons: Mapping[str, Sequence[int]]) -> int:
    """Tells which rows are left out and why, and counts them. A reason reads on from "3 rows"."""
    notes = [
        f"{len(rows):,} of {len(table):,} rows {reason} (first: {table.where(min(rows))})"
        for reason, rows in reasons.items()
        if rows
    ]
    dropped = sum(map(len, reasons.values()))
    if dropped == len(table):
        raise UserError(f"No row is left: {'; '.join(notes)}.")
    for note in notes:
        logger.warning("Dropped %s.", note.replace(" rows ", " rows that ", 1))
    return dropped


def _training_sources(data: SourcesConfig, rows: object) -> list[SourceConfig]:
    if rows is not None:
        return _sources("data", "data", data)
    sources = _sources("data.train", data.train, data)
    if not data.weights or not sources:
        return sources
    if len(data.weights) != len(sources):
        raise UserError(f"data.weights needs one weight for each of the {len(sources)} sources in data.train.")
    return [replace(source, weight=weight) for source, weight in zip(sources, data.weights, strict=True)]


def _sources(key: str, given: Sources | None, data: SourcesConfig) -> list[SourceConfig]:
    """Each source, with what it leaves out taken from `data`."""
    if not given:
        return []
    items = [given] if isinstance(given, str) else given
    sources = []
    for number, item in enumerate(items, 1):
        source = SourceConfig(item) if isinstance(item, str) else item
        if not source.path:
            raise UserError(f"{key}: source {number} needs a `path`.")
        own_eval_split = source.eval_split or (source.split if key == "data.eval" else None)
        completed = replace(
            source,
            config=source.config or data.config,
            split=source.split or data.split,
            eval_split=own_eval_split or data.eval_split,
            encoding=source.encoding or data.encoding,
        )
        sources.append(completed)
    return sources
