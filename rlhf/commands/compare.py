"""`rlhf compare`: trains every arm on every seed, and says which differences the seeds support."""

import json
import logging
from pathlib import Path

from rlhf.analysis.study import Standings
from rlhf.config.build import to_dict
from rlhf.config.experiment import changed_keys, differences
from rlhf.config.schema import TrainConfig
from rlhf.config.study import STUDY_FILE, Study
from rlhf.errors import UserError
from rlhf.runs.history import RunHistory, read_run
from rlhf.runs.logs import METRICS, REPORT, read_rows, write_whole
from rlhf.runtime.processes import Processes
from rlhf.tracking.console import print_table
from rlhf.tracking.report import write_report
from rlhf.training import rl
from rlhf.training.sweep import Failures, raise_failures, run_all, series_folder

logger = logging.getLogger(__name__)

RESULTS_FILE = "results.json"
# Arms that differ in these see other prompts or draws, or are scored on another scale.
COMMON_GROUND = ("data", "reward", "rollout.prompts_per_step", "rollout.group_size")

Runs = list[tuple[str, TrainConfig]]


def compare(study: Study) -> None:
    folder = series_folder(study.shared.run.dir, "study", study.shared.train.device)
    runs = study.runs(folder)
    Processes().on_main(lambda: _begin(study, runs, folder))
    failures = run_all(rl.train, [config for _, config in runs])
    Processes().on_main(lambda: _conclude(study, runs, failures, folder))
    raise_failures(failures, len(runs))


def _begin(study: Study, runs: Runs, folder: Path) -> None:
    if not (folder / STUDY_FILE).exists() and any(folder.glob("[!.]*")):
        raise UserError(f"run.dir: {folder} is not empty and is not a study's folder. Choose a new or empty one.")
    for _, config in runs:
        run = Path(str(config.run.dir))
        if read_rows(run / METRICS) and (changes := differences(read_run(run).config, to_dict(config))):
            raise UserError(f"{run} holds another experiment ({'; '.join(changes)}). Choose another run.dir.")
    first = next(iter(study.arms))
    for arm, config in study.arms.items():
        changed = changed_keys(to_dict(study.shared), to_dict(config))
        if uneven := [key for key in changed if any(f"{key}.".startswith(f"{start}.") for start in COMMON_GROUND)]:
            logger.warning("%s and %s differ in %s, so they are not like for like.", arm, first, ", ".join(uneven))
        own, other = config.algo.estimator, study.shared.algo.estimator
        if own.path and own.path == other.path and own.name != other.name:
            logger.warning(
                "algo.estimator.path replaces the estimator of both %s and %s. To set yours against them, "
                "give it an arm: compare.arms.mine.algo.estimator.path=%s",
                *(arm, first, own.path),
            )
    _write_json(folder / STUDY_FILE, study.record())


def _conclude(study: Study, runs: Runs, failures: Failures, folder: Path) -> None:
    finished: dict[str, list[RunHistory]] = {arm: [] for arm in study.arms}
    for arm, config in runs:
        if config.run.dir not in failures:
            finished[arm].append(read_run(Path(str(config.run.dir))))
    standings = Standings(finished, study.seeds)
    errors = {Path(run).name: str(error) for run, error in failures.items()}
    _write_json(folder / RESULTS_FILE, standings.record() | {"failures": errors})
    if not any(finished.values()):
        return
    print_table(standings.verdict(), *standings.table())
    labels, folders = zip(*((arm, run.folder) for arm in finished for run in finished[arm]), strict=True)
    write_report(folders, folder / REPORT, labels=labels, table=standings.table(), verdict=standings.verdict())
    logger.info("Results: %s\nReport:  %s", folder / RESULTS_FILE, folder / REPORT)


def _write_json(path: Path, record: dict[str, object]) -> None:
    try:
        write_whole(path, json.dumps(record, indent=2) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
