"""An earlier run's checkpoint as a model: its config, the names of its tensors, and an adapter's base."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
import yaml

from nemo_rl.config.earlier_runs import INDEX_IN_A_STEP, STEP, step_at, steps_in
from nemo_rl.config.paths import locate
from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.config.schema.algorithms import algorithm_of
from nemo_rl.config.secrets import as_if_stored_now, revealed
from nemo_rl.config.tree import walk
from nemo_rl.models.lora import Lora
from nemo_rl.models.quantised import Form, Quantisation

INDEX = INDEX_IN_A_STEP.name
SUMMARY = "summary.json"  # the index's checksum and the files' sizes. Format 1 has none, and is unsorted.
BASE_PRECISION = "policy.megatron_cfg.peft.base_precision"
_KEY = "policy.model_name"


@dataclass(frozen=True)
class SavedModel:
    folder: Path

    @property
    def model_files(self) -> Path:
        return self.folder / "policy" / "tokenizer"

    @property
    def index(self) -> Path:
        return self.folder / INDEX_IN_A_STEP

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The recipe that saved it, by dotted key."""
        with self._reading(self.folder / "config.yaml") as content:
            return dict(walk(as_if_stored_now(dict(yaml.safe_load(content)))))

    @cached_property
    def lora(self) -> Lora | None:
        if not self.settings.get("policy.megatron_cfg.peft.enabled"):
            return None
        with self._reading(self.folder / "adapter.json") as content:
            keys = json.loads(content)
            return Lora(keys["rank"], keys["alpha"], keys["shared_outer"], frozenset(keys["targets"]), keys["unties"])

    @property
    def base_name(self) -> str | None:
        """The model that an adapter was trained on. None for a whole model, and for random weights."""
        if not self.lora or self.settings.get("policy.random_init"):
            return None
        return revealed(self.settings[_KEY], f"{self.folder}/config.yaml: {_KEY}", "name an export of the checkpoint")

    @property
    def base_precision(self) -> Form | None:
        return self.settings.get(BASE_PRECISION) if self.lora else None

    @property
    def seed(self) -> int:
        return int(self.settings[f"{algorithm_of(self.settings)}.seed"])

    def has_adapter(self, lora: Lora | None) -> bool:
        """Whether a run with this adapter can go on training the stored one. Its config.json is untied already."""
        return lora is not None and self.lora is not None and replace(lora, unties=self.lora.unties) == self.lora

    def check_tensors(self) -> None:
        """Raises for damage that shows without reading a block. Format 1's shows only in `shapes`."""
        if not (file := self.index.with_name(SUMMARY)).exists():
            return
        with self._reading(self.index) as index, self._reading(file) as content:
            summary = json.loads(content)
            if summary["checksum"] != xxhash.xxh3_64_hexdigest(index):
                raise self._damaged(f"{INDEX} has the wrong checksum")
            for name, size in summary["sizes"].items():
                if self.index.with_name(name).stat().st_size < size:
                    raise self._damaged(f"{name} is cut short")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors, without the optimizer's."""
        self.check_tensors()
        with self._reading(self.index) as content:
            count, *lines = content.splitlines()
            if int(count) != len(lines):
                raise self._damaged(f"{INDEX} is cut short")
            blocks = (json.loads(line) for line in lines if not line.startswith(b'["optimizer.'))
            return {name: tuple(shape) for name, shape, *_ in blocks}

    def lineage(self) -> list["SavedModel"]:
        """This checkpoint, and those that its adapter was trained on."""
        chain = [self]
        while (name := chain[-1].base_name) and (base := find_saved(name)):
            if base in chain:
                cause = f"{chain[-1].folder} holds an adapter for {name}, which is now a later checkpoint."
                raise refuse(_KEY, cause, "Put the base that it was trained on back there.")
            chain.append(base)
        return chain

    @contextlib.contextmanager
    def _reading(self, file: Path) -> Iterator[bytes]:
        try:
            yield file.read_bytes()
        except yaml.YAMLError:  # its message quotes the file, which may hold a secret
            raise self._damaged(f"{file.name} cannot be read") from None
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise self._damaged(f"{file.name} cannot be used ({error})") from None

    def _damaged(self, cause: str) -> RecipeError:
        return refuse(
            _KEY, f"The checkpoint {self.folder} is damaged: {cause}.", "Copy it again, or name another step."
        )


def find_saved(name: str, key: str = _KEY) -> SavedModel | None:
    """None if `name` is no checkpoint and no run's folder."""
    folder = locate(name)
    if step := step_at(name):
        if step.name.startswith("tmp_step_") or not (step / "training_info.json").exists():
            raise refuse(key, f"{step} is an unfinished checkpoint.", "Name a step that was saved or copied whole.")
        return SavedModel(step.resolve())
    if not folder.exists() and STEP.fullmatch(folder.name) and (others := steps_in(folder.parent)):
        cause = f"{name} was never saved, or that run's checkpointing.keep_top_k has deleted it."
        remedy = (
            f"That run has {', '.join(step.name for step in others)}. A run that began with {folder.name} cannot "
            "resume without it: restore it, or start a new run from this run's own checkpoint."
        )
        raise refuse(key, cause, remedy)
    if not (folder / "config.json").exists() and ((folder / ".lock").exists() or any(folder.glob("tmp_step_*"))):
        raise refuse(key, f"{name} holds no finished checkpoint.", "Name the checkpoint_dir of a run that has saved.")
    return None


def base_for_peft(name: str, lora: Lora) -> str | None:
    """The model that PEFT must load under an adapter whose run named `name`. None if only we can read that model."""
    for saved in first.lineage() if (first := find_saved(name)) else ():
        if not (saved.has_adapter(lora) and saved.base_name) or saved.settings.get("policy.hf_config_overrides"):
            return None
        name = saved.base_name
    return name


class AdapterFiles(dict[str, Path]):
    """The file of each tensor of an adapter's checkpoint and of its base."""

    def __init__(
        self,
        saved: SavedModel,
        base: dict[str, Path] | None,
        quantisation: Quantisation | None,
        names: list[str],
        is_merged: bool,
    ) -> None:
        super().__init__((base or {}) | dict.fromkeys(names, saved.index))
        self.saved = saved
        self.base = base  # None: random weights
        self.quantisation = quantisation  # of the base, as the adapter was trained on it
        self.is_merged = is_merged  # otherwise the run goes on training the adapter
        self.checked_for: set[str] = set()  # precisions
