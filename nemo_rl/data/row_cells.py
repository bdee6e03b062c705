"""The cells of a row that holds a conversation or a pair, by names in any letter case."""

from dataclasses import dataclass
from typing import Any

from nemo_rl.data.chats import from_text, without_nulls
from nemo_rl.data.conversations import is_blank
from nemo_rl.data.rows import Row, folded, value_in

NO_RESPONSE = "rows_without_response"
TIE = "ties"
UNDESIRABLE = "rows_labelled_false"


class LeftOut(Exception):
    """A row is well formed, and teaches nothing. The argument is the fault's name."""


@dataclass
class RowCells:
    row: Row
    is_padded: bool

    def __post_init__(self) -> None:
        self._folded = {folded(name): value for name, value in self.row.items() if value is not None}

    def __getitem__(self, name: str) -> Any:
        value = self.row.get(name)
        if value is None and (value := self._folded.get(folded(name))) is None and "." in name:
            column, _, field = name.partition(".")
            holder = self[column]
            is_text = isinstance(holder, str) and holder.lstrip().startswith("{")
            value = value_in(from_text(holder, column) if is_text else holder, field)
        return without_nulls(value) if self.is_padded else value

    def first(self, names: list[str], may_be_blank: bool = False) -> tuple[str, Any]:
        """The first of the columns that has a value, and that value."""
        for name in names:
            if (value := self[name]) is not None and (may_be_blank or not is_blank(value)):
                return name, value
        return "", None

    def nested(self, name: str) -> Any:
        """A cell that holds a list, which a CSV has as text."""
        return from_text(value, name) if isinstance(value := self[name], str) and value.strip() else value
