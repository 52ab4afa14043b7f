"""What every kind of training shares: the folder, resuming, evaluation, checkpoints, stopping and the final model."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, Protocol

from rlhf.config.build import to_dict
from rlhf.config.schema import StageConfig
from rlhf.errors import Interrupted, UserError
from rlhf.runs import checkpoint
from rlhf.runs.export import write_model
from rlhf.runs.folder import RunFolder, new_run_dir
from rlhf.runs.result import Run
from rlhf.runtime.learner import Learner
from rlhf.runtime.phases import Phases
from rlhf.runtime.precision import choose_dtype
from rlhf.runtime.processes import Processes
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.signals import StopRequest
from rlhf.runtime.tensors import whole
from rlhf.runtime.usage import peak_memory_gb, reset_peak_memory, return_kept_memory, reused_memory, spare_small_blocks
from rlhf.tracking.tracker import Tracker

logger = logging.getLogger(__name__)

Kind = Literal["train", "sft", "rm"]
Metrics = dict[str, Any]
Records = list[dict[str, Any]]
Callback = Callable[[int, Metrics], bool | None]


class Stage(Protocol):
    total_steps: int
    learners: dict[str, Learner]
    """By role. The one called `model` is the run's result."""
    state: dict[str, Any]
    """The JSON values that a checkpoint holds beside the learners."""
    fingerprints: dict[str, str]
    """By config key: what must be the same for a run to go on, although the config cannot show it."""
    has_held_out: bool
    sampler_name: str | None

    def step(self, step: int, phases: Phases) -> tuple[Metrics, Records]: ...

    def evaluate(self) -> tuple[Metrics, Records]: ...

    def merit(self, evaluation: Metrics) -> float | None:
        """Higher is better. It picks the best checkpoint."""

    def prepare_to_save(self) -> None:
        """Brings `state` up to date with the weights, before a checkpoint or the final model is written."""


Build = Callable[[Runtime, ExitStack], Stage]


def run_stage(config: StageConfig, kind: Kind, label: str, build: Build, callbacks: Sequence[Callback] = ()) -> Run:
    """Starts the run, continues it, or returns at once if it is finished. Every process calls this."""
    began, runtime = time.monotonic(), Runtime(config.train)
    try:
        with reused_memory(), ExitStack() as stack:
            driver = _Driver(config, kind, label, runtime, stack, began)
            del runtime  # Its accelerator holds on to the models.
            run = Run(driver.path)
            if not driver.is_finished():
                driver.run(build, callbacks)
            del driver  # So that the models are freed before the memory is given back.
    except Interrupted:
        Processes().wait()  # A launcher kills all processes once one exits, and the first has logs to close.
        raise
    return run


class _Driver:
    folder: RunFolder  # These two exist on the main process only.
    tracker: Tracker

    def __init__(
        self, config: StageConfig, kind: Kind, label: str, runtime: Runtime, stack: ExitStack, began: float
    ) -> None:
        self.config, self.kind, self.runtime, self.stack, self.began = config, kind, runtime, stack, began
        self.processes = self.runtime.processes
        self.on_main = self.processes.on_main
        self.path = self.on_main(lambda: Path(config.run.dir).expanduser() if config.run.dir else new_run_dir(label))
        self.values = to_dict(config) | {"run": {"dir": str(self.path)}}
        self.summary = self.on_main(self._open_folder)
        self.progress: dict[str, Any] = {"step": 0, "seconds": 0.0, "best": None}
        self.saved_step, self.saved_at = 0, self.began
        reset_peak_memory(self.runtime.device)

    def _open_folder(self) -> dict[str, Any] | None:
        self.folder = RunFolder(self.path)
        self.stack.callback(self.folder.close)
        self.folder.check_same_experiment(self.kind, self.values)
        return self.folder.summary()

    def is_finished(self) -> bool:
        if not self.summary or (self.config.train.steps or self.summary["planned_steps"]) > self.summary["steps"]:
            return False
        logger.info(
            "%s has finished its %d steps. A higher train.steps continues it.", self.path, self.summary["steps"]
        )
        return True

    def run(self, build: Build, callbacks: Sequence[Callback]) -> None:
        newest = self.on_main(self._starting_point)
        if newest and self.on_main(lambda: self.folder.precision()) != "fp16":
            # fp16 has less range than what the run has had so far, so `auto` does not move it there.
            self.runtime.dtype = choose_dtype(self.config.train.precision, self.runtime.device, auto_takes_fp16=False)
        with Phases()("loading"):
            stage = build(self.runtime, self.stack)
            self._require_same_inputs(stage)
            if newest:
                self._restore(stage, newest)
        self.runtime.announce(stage.sampler_name)
        self.stack.enter_context(self.runtime.tf32())
        self.stack.enter_context(spare_small_blocks())  # Only now, or loading would use them up.
        stop = self.stack.enter_context(StopRequest())
        self.on_main(lambda: self._begin(stage))
        if self.progress["step"] == 0 and stage.has_held_out:
            self._evaluate(stage, Phases())
        while self.progress["step"] < stage.total_steps and not self._step(stage, stop, callbacks):
            pass
        self._finish(stage)

    def _starting_point(self) -> Path | None:
        newest = self.folder.newest_whole_checkpoint()
        if self.summary and (not newest or checkpoint.read_state(newest)["step"] < self.summary["steps"]):
            raise UserError(
                f"{self.path} has finished, and has no whole checkpoint of its last step to go on from. "
                f"Start a new run from model.name={self.path / 'model'}."
            )
        if self.summary:
            logger.info("%s had finished. Its model/ will be replaced when the further steps are done.", self.path)
        elif not newest and (self.path / "metrics.jsonl").exists():
            logger.info("%s stopped before its first checkpoint, so it starts again.", self.path)
        return newest

    def _require_same_inputs(self, stage: Stage) -> None:
        """Each process reads the data and the models itself, perhaps from another machine's disk."""
        first, *others = self.processes.gather(stage.fingerprints)
        if differing := [key for key in first if any(other.get(key) != first[key] for other in others)]:
            raise UserError(
                f"{differing[0]}: the processes did not all read the same content. Give every machine the same files."
            )

    def _restore(self, stage: Stage, source: Path) -> None:
        stored = checkpoint.read_state(source)
        for key, fingerprint in stage.fingerprints.items():
            if stored["fingerprints"].get(key, fingerprint) != fingerprint:
                raise UserError(
                    f"{key}: its content has changed since {self.path} began. Restore it, or start a new run. "
                    "If a model is the same, go back to the transformers version in run.json."
                )
        if stored["step"] > stage.total_steps:
            raise UserError(f"train.steps is {stage.total_steps}, but {self.path} is already at step {stored['step']}.")
        checkpoint.restore(source, stage.learners)
        stage.state = stored["stage"]
        self.progress = {name: stored[name] for name in self.progress}
        self.saved_step = stored["step"]
        was, now = stored["config"]["eval"], self.values["eval"]
        if self.progress["best"] and any(was[key] != now[key] for key in was if key != "every"):
            logger.info("The evaluation has changed, so the next one starts the search for the best checkpoint anew.")
            self.progress["best"]["merit"] = None
        logger.info("Going on from %s.", source)

    def _begin(self, stage: Stage) -> None:
        runtime = self.runtime
        what_runs = {"device": runtime.device.type, "precision": runtime.precision, "sampler": stage.sampler_name}
        run_id = self.folder.begin(self.kind, self.values, what_runs)
        steps = {"total_steps": stage.total_steps, "start_step": self.progress["step"]}
        tracker = Tracker(self.path, self.values, self.config.log.wandb, kind=self.kind, run_id=run_id, **steps)
        self.tracker = self.stack.enter_context(tracker)

    def _step(self, stage: Stage, stop: StopRequest, callbacks: Sequence[Callback]) -> bool:
        """Returns whether a callback ended the run."""
        step = self.progress["step"] = self.progress["step"] + 1
        phases, start = Phases(), time.perf_counter()
        metrics, records = stage.step(step, phases)
        metrics = {"step": step, **metrics, "time/step": time.perf_counter() - start}
        self.progress["seconds"] += metrics["time/step"]
        if stage.has_held_out and (step == stage.total_steps or _is_due(step, self.config.eval.every)):
            metrics |= self._evaluate(stage, phases)
        metrics |= phases.seconds
        self.on_main(lambda: self.tracker.step(step, metrics, records))

        ended = self.on_main(lambda: True in [callback(step, dict(metrics)) is True for callback in callbacks])
        reason = self._reason_to_stop(stop) if step < stage.total_steps and not ended else None
        if reason or self.on_main(lambda: self._checkpoint_is_due(step)):
            self._save(stage)
        if reason:
            raise Interrupted(f"Stopped by {reason} after step {step}. Go on with `rlhf resume {self.path}`.")
        return ended

    def _evaluate(self, stage: Stage, phases: Phases) -> Metrics:
        with phases("eval"):
            metrics, records = stage.evaluate()
        step, merit, best = self.progress["step"], stage.merit(metrics), self.progress["best"]
        if step and merit is not None and (best is None or best["merit"] is None or merit > best["merit"]):
            self.progress["best"] = {"step": step, "merit": merit}
        self.on_main(lambda: self.tracker.evaluation(step, metrics, records))
        return metrics

    def _reason_to_stop(self, stop: StopRequest) -> str | None:
        """A signal may reach one process only, and their clocks differ, so they agree on it."""
        limit = self.config.train.max_time
        own = stop.reason or ("train.max_time" if limit and time.monotonic() - self.began >= limit else None)
        return next(filter(None, self.processes.gather(own)), None)

    def _checkpoint_is_due(self, step: int) -> bool:
        config = self.config.checkpoint
        is_best = config.every > 0 and step == self._best_step()
        return is_best or _is_due(step, config.every) or 0 < config.minutes * 60 <= time.monotonic() - self.saved_at

    def _best_step(self) -> int | None:
        return (self.progress["best"] or {}).get("step")

    def _state(self, stage: Stage) -> dict[str, Any]:
        own = {"kind": self.kind, "config": self.values, "stage": stage.state, "fingerprints": stage.fingerprints}
        return self.progress | own

    def _save(self, stage: Stage) -> None:
        step = self.saved_step = self.progress["step"]
        stage.prepare_to_save()
        self.on_main(lambda: self.tracker.sync())
        checkpoint.save(self.path / f"checkpoints/step-{step:06}", stage.learners, self._state(stage), self.processes)
        self.on_main(lambda: self.folder.prune(self.config.checkpoint.keep, self._best_step()))
        self.saved_at = time.monotonic()

    def _finish(self, stage: Stage) -> None:
        step = self.progress["step"]
        stage.prepare_to_save()
        if self.config.checkpoint.every and self.saved_step != step:
            self._save(stage)
        peak = max(self.processes.gather(peak_memory_gb(self.runtime.device)))
        summary = {
            "steps": step,
            "planned_steps": stage.total_steps,
            "seconds": self.progress["seconds"],
            "peak_memory_gb": peak,
        }
        for learner in stage.learners.values():
            learner.optimizer.state.clear()  # Makes room for writing the model.
        return_kept_memory()
        weights = {}
        for name, weight in stage.learners["model"].parameters.items():
            gathered = whole(weight)
            if self.processes.is_main:
                weights[name] = gathered.cpu()

        def write() -> None:
            write_model(self.path / "model", weights, self._state(stage))
            self.folder.finish(summary)
            self.tracker.finish(self.path / "model")

        self.on_main(write)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
