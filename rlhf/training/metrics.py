"""What is logged about a step's experience."""

from functools import cache

from transformers import PreTrainedTokenizerBase

from rlhf.algo.estimation import explained_variance
from rlhf.training.batch import Experience
from rlhf.types import Episode, Metrics, Record


def experience_metrics(experience: Experience, is_stale: bool) -> Metrics:
    batch, trained, metrics = experience.batch, experience.trained, {}
    # A mean over samples estimates a KL only for the weights that drew them. For any others it can even be negative.
    drawn_with = batch.sampled if is_stale else batch.old
    for name, other in (("kl/mean", batch.ref), ("teacher/kl", batch.teacher)):
        if other is not None and trained.any():
            metrics[name] = float((drawn_with - other)[trained].double().sum() / experience.scored.sum())
    if batch.correction and trained.any():
        metrics |= batch.correction.metrics(trained)
    if batch.values is not None and experience.returns is not None:
        metrics["critic/explained_variance"] = explained_variance(batch.values, experience.returns, trained)
    return metrics


def token_details(experience: Experience, tokenizer: PreTrainedTokenizerBase) -> list[Record]:
    """For `log.tokens`: all that it takes to recompute the step."""
    batch, anchor = experience.batch, tokenizer.encode("a", add_special_tokens=False)

    @cache
    def piece(token: int) -> str:  # Decoded alone, a token may lose its leading space.
        return tokenizer.decode([*anchor, token]).removeprefix(tokenizer.decode(anchor))

    tensors = {
        "logprobs": batch.old,
        "ref_logprobs": batch.ref,
        "teacher_logprobs": batch.teacher,
        "values": batch.values,
        "advantages": experience.advantages,
    }
    if batch.old is not batch.sampled:
        tensors["sampler_logprobs"] = batch.sampled
    records = []
    for row, (_, episode) in enumerate(batch.rows):
        ids = episode.ids
        record: Record = {"prompt_ids": episode.prompt.ids, "completion_ids": ids, "tokens": list(map(piece, ids))}
        for name, values in tensors.items():
            if values is not None:
                record[name] = episode.aligned(values[row, : episode.length].tolist())
        records.append(record | _turn_details(episode) if episode.has_environment else record)
    return records


def _turn_details(episode: Episode) -> Record:
    details: Record = {
        "policy_mask": list(map(int, episode.policy_mask)),
        "turn_lengths": [len(turn.completion.ids) for turn in episode.turns],
    }
    if any(turn.context for turn in episode.turns):
        details["turn_prompt_ids"] = [turn.context or episode.prompt.ids for turn in episode.turns]
    return details
