"""What an eval leaves in its folder: each model's scores and responses, how they were made, and their differences."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from nemo_rl.algorithms.eval_models import EvalModel
from nemo_rl.config import Config
from nemo_rl.rollout.inputs import Inputs
from nemo_rl.rollout.prompt_scores import PromptScores
from nemo_rl.rollout.rollouts import Group
from nemo_rl.rollout.samples import logged_samples
from nemo_rl.tracking.samples import RESPONSES, write_samples
from nemo_rl.tracking.tracker import new_launch_folder

FORMAT_VERSION = 1  # of scores.json and comparison.json


class EvalFolder:
    def __init__(self, config: Config, inputs: Inputs, compares: bool) -> None:
        self._config = config
        self._compares = compares
        self._conditions = _conditions(config, inputs)
        self.path = new_launch_folder(Path(config.logger.log_dir).expanduser(), "eval")
        (self.path / "config.yaml").write_text(yaml.safe_dump(config.settings(), sort_keys=False))

    def write_model(self, model: EvalModel, groups: Sequence[Group], scores: PromptScores) -> None:
        folder = self.path / model.name if self._compares else self.path
        folder.mkdir(exist_ok=True)
        write_samples(folder / RESPONSES, logged_samples(groups))
        record = score_record(scores, len(groups[0].trajectories)) | {"weights": model.weights(self._config)}
        if model.checkpoint:
            with (model.checkpoint.tensors / "index.jsonl").open("rb") as index:  # it has each tensor's checksum
                checksum = hashlib.file_digest(index, "sha256").hexdigest()[:16]
            record |= {"step": model.checkpoint.progress().total_steps, "weights_checksum": checksum}
        _write(folder / "scores.json", record | self._conditions)

    def write_comparison(self, scores: Mapping[str, PromptScores]) -> None:
        if not self._compares:
            return
        baseline, *others = scores
        theirs = _parts(scores[baseline])
        differences = {
            model: {
                prefix + name: estimate._asdict()
                for prefix, part in _parts(scores[model]).items()
                for name, estimate in part.minus(theirs[prefix]).items()
            }
            for model in others
        }
        _write(self.path / "comparison.json", {"baseline": baseline, "differences": differences})


def score_record(scores: PromptScores, k: int) -> dict[str, Any]:
    values: dict[str, float] = {}
    intervals = {}
    for prefix, part in _parts(scores).items():
        values |= {prefix + name: count for name, count in part.counts().items()}
        for name, estimate in part.estimates().items():
            values[prefix + name] = estimate.value
            intervals[prefix + name] = [estimate.low, estimate.high]
    return {f"mean@{k}": values["reward"], **values, "intervals": intervals}


def _parts(scores: PromptScores) -> dict[str, PromptScores]:
    return {"": scores} | {f"dataset/{name}/": part for name, part in scores.by("dataset").items()}


def _conditions(config: Config, inputs: Inputs) -> dict[str, Any]:
    """Scores are comparable if these are equal."""
    settings = config.settings()
    generation = config.policy.generation
    checksums = defaultdict[str, Any](hashlib.sha256)
    for prompt in inputs.validation:
        checksums[prompt.example.dataset].update(json.dumps([prompt.tokens.tolist(), prompt.example.gold]).encode())
    return {
        "data_fingerprints": {name: checksums[name].hexdigest()[:16] for name in sorted(checksums)},
        "environments": {name: settings["env"][name] for name in inputs.environments},
        "sampling": {
            "responses_per_prompt": config.online.val_num_generations_per_prompt,
            "temperature": generation.val_temperature,
            "top_p": generation.val_top_p,
            "top_k": generation.val_top_k,
            "max_new_tokens": generation.max_new_tokens,
            "max_total_sequence_length": config.policy.max_total_sequence_length,
            "max_rollout_turns": config.online.max_rollout_turns,
            "backend": generation.backend,
        },
        "seed": config.online.seed,
    }


def _write(path: Path, record: dict[str, Any]) -> None:
    path.write_text(json.dumps(record | {"format_version": FORMAT_VERSION}, indent=2, default=str))
