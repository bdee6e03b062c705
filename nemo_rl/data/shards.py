"""Data sets that are several files."""

import logging
import re
from collections.abc import Iterable
from pathlib import PurePath

from nemo_rl.data.files import is_data_file
from nemo_rl.data.rows import some

logger = logging.getLogger(__name__)

# What lies beside shards and holds no rows: Spark's markers, Excel's lock files, checksums and notes.
_NO_DATA = re.compile(r"[._~].*|licen[cs]e.*|readme.*|.*\.(md|crc|md5|sha\d*)", re.IGNORECASE)


def in_natural_order(files: Iterable[str]) -> list[str]:
    """`part-2` comes before `part-10`, on any file system and in any locale."""

    def key(file: str) -> tuple[list[str | int], str]:
        return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", file))], file

    return sorted(files, key=key)


def readable(files: list[str], label: str) -> list[str]:
    """The files of a known format. The others may be shards too, so they are reported."""
    found = [file for file in files if is_data_file(file) and not PurePath(file).name.startswith("~$")]
    if found:
        warn_unread([file for file in files if not is_data_file(file)], label, "their format is unknown")
    return found


def warn_unread(files: list[str], label: str, reason: str) -> None:
    if names := [name for file in files if not _NO_DATA.fullmatch(name := PurePath(file).name)]:
        logger.warning("%s: %d file(s) are not read, as %s: %s.", label, len(names), reason, some(names))
