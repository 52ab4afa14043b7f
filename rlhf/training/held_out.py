"""One evaluation from those of several held-out sets."""

from collections.abc import Mapping

from rlhf.rollout.records import join_records
from rlhf.types import Metrics, Record

Evaluation = tuple[Metrics, list[Record]]


def join_evaluations(by_set: Mapping[str, Evaluation]) -> Evaluation:
    """The first set's metrics also keep their plain names. Those pick the best checkpoint, and rank a study's arms."""
    metrics = dict(next(iter(by_set.values()))[0])
    for name in filter(None, by_set):
        metrics |= {key.replace("eval/", f"eval/{name}/", 1): value for key, value in by_set[name][0].items()}
    return metrics, join_records({name: records for name, (_, records) in by_set.items()})
