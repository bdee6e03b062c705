"""A recipe's data sets become conversations or preference pairs. Every row is checked before training starts."""

from array import array
from collections.abc import Hashable
from dataclasses import replace
from typing import Literal

import numpy as np

from nemo_rl.config import Config
from nemo_rl.config.data_conflicts import require_kind
from nemo_rl.config.problems import Problem, refuse
from nemo_rl.config.schema.data import DataConfig, DatasetConfig
from nemo_rl.data.chats import BadRow
from nemo_rl.data.conversations import REASONING, Conversation, OfflineRow, Pair
from nemo_rl.data.row_cells import NO_RESPONSE, TIE, UNDESIRABLE, LeftOut
from nemo_rl.data.row_checks import MAX_FORMS
from nemo_rl.data.row_formats import RowReader
from nemo_rl.data.row_store import RowStore
from nemo_rl.data.rows import Batch, find_column, some
from nemo_rl.data.sources import batches_of
from nemo_rl.data.splits import FAULT_OF_OVERLAP, Examples, Splits, Subset, reported, split
from nemo_rl.errors import UserError

OfflineKind = Literal["conversations", "pairs"]
OfflineSplits = Splits[OfflineRow]
_ROWS_FOR_COLUMNS = 1000
_FAULTS = {
    NO_RESPONSE: ("rows have an empty response, or none, and are left out", "Mend or remove those rows."),
    TIE: ("rows prefer neither response, and are left out", "A tie teaches nothing."),
    UNDESIRABLE: ("rows have the label false, and are left out", "SFT would teach their completions."),
    "validation_overlap": FAULT_OF_OVERLAP,
}
_USE_IT = (
    "Name it in the data set's prompt_template, or name the prompt's column to read that alone.",
    "Write it into the response between <think> and </think>, or rename the column.",
)


class OfflineDataset:
    def __init__(self, source: DatasetConfig, key: str, seed: int, kind: OfflineKind) -> None:
        require_kind(source, key, kind)
        self.source, self.key, self.seed = source, key, seed
        self._reader = reader = RowReader(source, key, has_pairs=kind == "pairs")
        self._store = RowStore[Batch](source.data_path or source.dataset_name)
        self._first_of_form: dict[Hashable, int] = {}
        self._names: dict[str, None] = {}  # of all columns, in order
        self.left_out = {fault: array("I") for fault in (NO_RESPONSE, TIE, UNDESIRABLE)}
        self._unread: dict[str, str] = {}  # columns, each with a row that has it
        self._first_pair: dict[bool, str] = {}  # the place of a pair of whole texts, and of any other

        hashes = array("q")
        wanted = reader.template.wanted or [*reader.prompts, *reader.responses]
        for batch in batches_of(source, key, seed, wanted, pairs=kind == "pairs"):
            hashes.extend(self._check(batch))
            self._store.append(batch, len(batch))
        self.prompt_hashes = np.frombuffer(hashes, np.int64)
        is_used = np.ones(len(hashes), bool)
        for rows in self.left_out.values():
            is_used[rows] = False
        self.rows = np.arange(len(hashes), dtype=np.uint32)[is_used]
        self._require_rows(kind)

    def _check(self, batch: Batch) -> list[int]:
        """The hash of each row's prompt, without its system messages."""
        hashes, names = [], batch.names
        self._names |= dict.fromkeys(names[:100])
        for index, values in enumerate(batch.rows()):
            number = len(self._store) + index
            try:
                row = self._reader.read(values, batch.pads_with_nulls, "")
            except BadRow as error:
                raise error.at(batch.place(index)) from None
            except LeftOut as fault:
                self.left_out[fault.args[0]].append(number)
                hashes.append(0)
                continue
            hashes.append(
                hash("\0".join([message["content"] for message in row.prompt if message["role"] != "system"]))
            )
            if len(self._first_of_form) < MAX_FORMS:
                self._first_of_form.setdefault(_form(row), number)
            if isinstance(row, Pair) and row.chosen.is_plain_text not in self._first_pair:
                self._first_pair[row.chosen.is_plain_text] = batch.place(index)
            if number < _ROWS_FOR_COLUMNS:
                for name in self._reader.unread(values, batch.pads_with_nulls):
                    self._unread.setdefault(name, batch.place(index))
        return hashes

    def _require_rows(self, kind: OfflineKind) -> None:
        names = list(self._names)
        if not self._store:
            raise refuse(f"{self.key}.data_path", "The data set has no rows.", "Add some, or name another.")
        for name in filter(self.source.has_changed, ("system_key", "tool_key", "prompt_key")):
            if (column := getattr(self.source, name)) and not find_column([column, column.partition(".")[0]], names):
                cause = f"There is no column {column}, only {some(names, 10)}."
                raise refuse(f"{self.key}.{name}", cause, "Correct its name, or remove the key.")
        if len(self._first_pair) > 1:  # two responses that happen to start alike would pass for whole texts
            cause = f"it has no prompt, and {self._first_pair[False]} has one"
            raise BadRow(cause, "Fill it in, or give pairs of whole texts a data set of their own.").at(
                self._first_pair[True]
            )
        if self.left_out[UNDESIRABLE] and not len(self.rows):
            raise UserError(f"{self.place(0)}: no row has the label true.\n  Rename the column label to train on them.")
        if self.left_out[TIE] and not len(self.rows):
            raise UserError(f"{self.place(0)}: no row prefers one response to another.\n  A tie teaches nothing.")
        if not len(self.rows):
            keys = "chosen_key and rejected_key" if kind == "pairs" else "output_key"
            raise UserError(
                f"{self.place(0)}: no row has a response. Columns: {some(names, 10)}.\n"
                f"  Name the response's column with the data set's {keys}."
            )

    def place(self, row: int) -> str:
        batch, index = self._store.find(row)
        return batch.place(index)

    def example(self, row: int) -> OfflineRow:
        """A row that is left out has its place, and no messages."""
        batch, index = self._store.find(row)
        try:
            return self._reader.read(batch.row(index), batch.pads_with_nulls, batch.place(index))
        except LeftOut:
            return Conversation([], (), None, batch.place(index), str(self.source.name))

    def one_of_each_form(self) -> list[OfflineRow]:
        """A chat template that takes these should take the rest."""
        return list(map(self.example, self._first_of_form.values()))

    def warnings(self) -> list[Problem]:
        names = list(self._names)
        response = find_column(self._reader.responses, names)
        unread = [
            Problem(self.key, f"The model never sees the column {name} of {place}.", _USE_IT[name in REASONING])
            for name, place in self._unread.items()
        ]
        return [*self._reader.template.warnings(names, [response] if response else []), *unread]


def _form(row: OfflineRow) -> Hashable:
    """Whether the row has tools, and the kinds of message in it."""
    kinds = (
        (own["role"], len(own), bool(own["content"]), "</think>" in own["content"], len(own.get("tool_calls", ())) > 1)
        for own in row.messages
    )
    return bool((row.chosen if isinstance(row, Pair) else row).tools), frozenset(kinds)


def load_offline(data: DataConfig, kind: OfflineKind, seed: int, trains: bool = True) -> OfflineSplits:
    """Reads and splits the data. Unless the run `trains`, only the data that validation needs is read."""
    datasets = [
        OfflineDataset(source, key, seed if source.seed is None else source.seed, kind)
        for key, source in data.sources_in_use(trains)
    ]
    splits: OfflineSplits = split(datasets, trains, keeps_repeats=True)
    has_labels = any(own.left_out[UNDESIRABLE] for own in datasets)
    faults = {
        fault: Examples[OfflineRow](Subset(own, np.array(own.left_out[fault], np.uint32)) for own in datasets)
        for fault in [NO_RESPONSE, *[TIE] * (kind == "pairs"), *[UNDESIRABLE] * has_labels]
    } | splits.faults
    return replace(splits, faults=faults, reported=reported(faults, _FAULTS))


def load_rows(config: Config) -> OfflineSplits:
    splits = load_offline(config.data, "conversations" if config.sft else "pairs", config.loop.seed)
    for key in ("val_at_start", "val_at_end"):
        if getattr(config.loop, key) and not splits.validation:
            remedy = "Set data.validation or data.train.split_validation_size, or set this to false."
            raise refuse(f"{config.algorithm}.{key}", "There is no validation data.", remedy)
    return splits
