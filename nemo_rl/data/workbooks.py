"""Rows in an Excel workbook, as text, like those of the CSV that it would be saved as."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from nemo_rl.data.rows import Batch, find_column, some
from nemo_rl.data.tables import HEADER_WITHIN, header_score, read_table, warn_above_header
from nemo_rl.errors import UserError

MAX_UNPACKED_BYTES = 1 << 30


def read_workbook(path: Path, label: str, prompt_columns: Sequence[str]) -> Iterator[Batch]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{label}: it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB.\n  Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would not save again
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            yield from _rows_of_one_sheet(workbook.worksheets, label, prompt_columns)
    except UserError:
        raise
    except Exception as error:  # it raises whatever zipfile and its XML parser do
        raise UserError(f"{label}: not a valid workbook: {error}.\n  Save it again, as .xlsx or as CSV.") from None


def _rows_of_one_sheet(sheets: list[Any], label: str, prompt_columns: Sequence[str]) -> Iterator[Batch]:
    starts = {sheet: list(islice(_rows(sheet), HEADER_WITHIN)) for sheet in sheets}
    fitting = [sheet for sheet in sheets if any(find_column(prompt_columns, cells) for cells, _ in starts[sheet])]
    if len(fitting) > 1:
        titles = some([sheet.title for sheet in fitting])
        raise UserError(f"{label}: it has rows in the sheets {titles}.\n  Save each as a file of its own.")
    for sheet in fitting or [sheet for sheet in sheets if starts[sheet]][:1]:
        _, number = max(starts[sheet], key=lambda row: header_score(row[1], row[0], prompt_columns))
        warn_above_header((" ".join(cells) for cells, _ in starts[sheet][: number - 1]), label)
        yield from read_table(islice(_rows(sheet), number - 1, None), f"{label}, row ", prompt_columns)


def _rows(sheet: Any) -> Iterator[tuple[list[str], int]]:
    sheet.reset_dimensions()  # some writers state too few rows, and the rest would be left out
    return ((list(map(_text, cells)), number) for number, cells in enumerate(sheet.rows, start=1))


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    match value := cell.value:
        case None:
            return ""
        case str():
            return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16")
        case datetime():
            return str(value).removesuffix(" 00:00:00")
        case int() | float() if not isinstance(value, bool):
            number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel's precision
            if re.fullmatch(r"[0#.,]+\s*%", cell.number_format):
                return f"{(100 * number).normalize():f}%"
            return f"{number:f}".zfill(len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0)
    return str(value)
