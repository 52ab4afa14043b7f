"""Each rate, times the seconds that it is over, is a count of tokens that the run's files confirm."""

import pytest

from tests.support import supervised
from tests.support.small_runs import dump, train

pytestmark = pytest.mark.usefixtures("no_report")


def sampled(row):
    return row["speed/sampled_tokens_per_second"] * row["time/rollout"]


def trained(row):
    return row["speed/trained_tokens_per_second"] * row["time/update"]


def test_a_token_is_sampled_once_and_trained_in_each_epoch(tiny_llama, tmp_path):
    for row in train(tiny_llama, tmp_path, train__epochs=2).metrics:
        tokens = sum(len(record["completion_ids"]) for record in dump(tmp_path, row["step"]))
        assert (sampled(row), trained(row)) == pytest.approx((tokens, 2 * tokens))


def test_refills_count_as_sampled(tiny_llama, tmp_path):
    lengths = []

    def constant(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return [1.0] * len(completion_ids)

    (row,) = train(tiny_llama, tmp_path, constant, train__steps=1, rollout__max_refills=2).metrics
    assert row["batch/refills"] == 2 and sampled(row) == pytest.approx(sum(lengths))


def test_sft_counts_labelled_tokens_and_rm_whole_texts(tiny_llama, tmp_path):
    sft, rm = (supervised.run(kind, tiny_llama, tmp_path / kind) / "metrics.jsonl" for kind in ("sft", "rm"))
    row = supervised.read_rows(sft)[0]
    assert trained(row) == pytest.approx(row["train/tokens"])
    assert trained(supervised.read_rows(rm)[0]) == pytest.approx(sum(map(len, supervised.pair_texts())))
