"""Reading a stored record, with one clear message when it is damaged or too new."""

from pydantic import BaseModel, ValidationError

from nemo_rl.errors import UserError


class _Versioned(BaseModel):
    format_version: int


def parse_line[Record: BaseModel](kind: type[Record], line: bytes, place: str, newest: int, remedy: str) -> Record:
    """`place` is the file and line. `kind` has a `format_version`, and `newest` is the last that we can read."""
    try:
        record = kind.model_validate_json(line)
    except ValidationError as error:
        _refuse_newer(line, place, newest)
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise UserError(
            f"{place}: it is damaged.\n  {field}{': ' * bool(field)}{problem['msg']}.\n  {remedy}"
        ) from None
    if vars(record)["format_version"] > newest:
        _refuse_newer(line, place, newest)
    return record


def _refuse_newer(line: bytes, place: str, newest: int) -> None:
    try:
        version = _Versioned.model_validate_json(line).format_version
    except ValidationError:
        return
    if version > newest:
        raise UserError(f"{place}: it has format {version}.\n  This release reads up to {newest}.\n  Upgrade nemo-rl.")
