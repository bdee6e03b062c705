"""Folders and Hub data sets. `datasets` says which files make a split, and they are read like any other file."""

import glob
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from nemo_rl.config.paths import files_at, locate
from nemo_rl.config.problems import Problem, refuse
from nemo_rl.data.files import is_data_file, read_batches
from nemo_rl.data.rows import Batch, between, some
from nemo_rl.data.shards import in_natural_order, readable, warn_unread
from nemo_rl.errors import UserError
from nemo_rl.files import write_whole
from nemo_rl.models.hub import Unavailable

_Listing = dict[str, list[str]]  # the files of each split


@dataclass(frozen=True)
class HubDataset:
    name: str
    subset: str | None
    key: str  # the data set's key in the recipe
    prompt_columns: Sequence[str]

    def batches(self, splits: Sequence[str]) -> Iterator[Batch]:
        """The rows of the first of `splits` that exists. A split may be cut and joined, as in `train[:10%]+test`."""
        with self._loading():
            import datasets

            listing = _list_folder(self._folder, self.subset) if self._folder else _list_hub(self.name, self.subset)
            split = next((name for name in splits if name in listing), splits[-1])
            parts = re.split(r"\s*\+\s*", split) if split != "all" else list(listing)
            if missing := [name for part in parts if (name := part.partition("[")[0]) not in listing]:
                cause = f"{self.name} has no split {missing[0]}, only {some(list(listing), 10)}."
                raise refuse(f"{self.key}.split", cause, "Name one of those.")
        for part in parts:
            name, is_cut, _ = part.partition("[")
            batches = self._split(name, listing[name])
            if is_cut:
                rows = sum(map(len, self._split(name, listing[name])))
                with self._loading():
                    (cut,) = datasets.ReadInstruction.from_spec(part).to_absolute({name: rows})
                batches = between(batches, cut.from_, cut.to)
            yield from batches

    @property
    def _folder(self) -> Path | None:
        return folder if (folder := locate(self.name)).is_dir() else None

    def _split(self, name: str, files: list[str]) -> Iterator[Batch]:
        if not (files := readable(files, self.name)):
            yield from self._prepared(name)
        for file in files:
            if folder := self._folder:
                path, label = Path(file), file.replace(str(folder.resolve()), str(folder), 1)
            else:
                path, label = self._download(file)
            yield from read_batches(path, label, self.prompt_columns)

    def _download(self, url: str) -> tuple[Path, str]:
        """The address names a commit, so a file that is in the cache needs no network."""
        from huggingface_hub import hf_hub_download

        repository, _, rest = url.removeprefix("hf://datasets/").partition("@")
        commit, _, file = rest.partition("/")
        with self._loading():
            return Path(hf_hub_download(repository, file, repo_type="dataset", revision=commit)), f"{self.name}/{file}"

    def _prepared(self, split: str) -> Iterator[Batch]:
        """Loads a split through `datasets`, for a format that only it reads or data that only its cache holds."""
        import datasets

        from nemo_rl.data.arrow_rows import from_arrow

        with self._loading():
            dataset = datasets.load_dataset(str(self._folder or self.name), self.subset, split=split)
            if dataset.info.builder_name in ("csv", "json"):
                raise ValueError("its files are not here in a form that can be read without guessing at types.")
        return from_arrow(dataset.data.to_batches(), self.name)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        import datasets  # noqa: F401

        # `check` blocks torch by putting None in sys.modules, which `datasets` mistakes for the module.
        is_blocked = "torch" in sys.modules and sys.modules["torch"] is None and not sys.modules.pop("torch")
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # it raises whatever its HTTP client and its file readers do
            cause = f"The data set {self.name} could not be loaded: {str(error).strip().partition('\n')[0]}"
            if self._folder:
                remedy = "Check the folder, split and subset, or name one file."
                raise refuse(f"{self.key}.data_path", cause, remedy) from None
            remedy = f"Check the name, split and network, or give a copy as {self.key}.data_path."
            raise Unavailable([Problem(self.key, cause, remedy)]) from None
        finally:
            if is_blocked:
                sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _list_folder(folder: Path, subset: str | None) -> _Listing:
    """Without a card that lists them, every file counts. `datasets` would keep those of the commonest format."""
    import datasets
    from datasets.data_files import DataFilesDict, get_data_patterns
    from huggingface_hub import DatasetCard

    root, card = str(folder.resolve()), folder / "README.md"
    if subset not in (None, "default") or (card.is_file() and DatasetCard.load(card).data.get("configs")):
        return _as_listing(datasets.load_dataset_builder(root, subset).config.data_files.items())
    listing = _as_listing(DataFilesDict.from_patterns(get_data_patterns(root), root).items())
    unlisted = set(filter(is_data_file, files_at(f"{glob.escape(root)}/**"))).difference(*listing.values())
    warn_unread(in_natural_order(unlisted), str(folder), f"their names put them in none of {some(list(listing))}")
    return {split: in_natural_order(files) for split, files in listing.items()}


def _list_hub(name: str, subset: str | None) -> _Listing:
    """The listing is cached for a job that has no network."""
    import datasets

    cached = Path(datasets.config.HF_DATASETS_CACHE, "nemo-rl", quote(f"{name}:{subset or ''}.json", safe=""))
    known = json.loads(cached.read_text()) if cached.is_file() else None
    try:
        builder = datasets.load_dataset_builder(name, subset)
    except ConnectionError:
        if known is None:
            raise
        return dict(known)
    if not builder.config.data_files:  # it found the data set in its cache, and not on the Hub
        return known or {str(split): [] for split in builder.info.splits}
    if (listing := _as_listing(builder.config.data_files.items())) != known:
        write_whole(cached, json.dumps(listing).encode())
    return listing


def _as_listing(files: Iterable[tuple[object, Iterable[object]]]) -> _Listing:
    return {str(split): list(map(str, names)) for split, names in files}
