"""The commit that a script runs, and its place among the clone's other commits: `revision.json` in its folder."""

import subprocess
from pathlib import Path

from pydantic import BaseModel

from nemo_rl.errors import UserError
from nemo_rl.files import write_whole
from nemo_rl.suites.files import FORMAT_VERSION
from nemo_rl.tracking.history import ABBREVIATED, UNCOMMITTED, Ancestry
from nemo_rl.tracking.stored import parse_line

_FILE = "revision.json"
_LACKED_FOR_SECONDS, _MAX_LACKED = 30 * 86400, 500  # limits on the commits of other branches that are recorded


class Revision(BaseModel):
    commit: str
    subject: str
    ancestry: Ancestry | None = None
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, root: Path) -> "Revision":
        commit, _, subject = _git(root, "log", "-1", "--no-show-signature", "--format=%H %s").partition(" ")
        if _git(root, "status", "--porcelain", "--untracked-files=no"):
            subject += UNCOMMITTED
        dates = _git(root, "log", "--no-show-signature", "--format=%ct", commit, "--").split()
        committed = max(map(int, dates))
        lacked = []
        if _git(root, "rev-parse", "--is-shallow-repository") == "false":  # or its ancestors would seem to be lacking
            limits = f"--max-age={max(committed - _LACKED_FOR_SECONDS, 0)}", f"--max-count={_MAX_LACKED}"
            lacked = _git(root, "rev-list", *limits, "--branches", "--remotes", f"^{commit}", "--").split()
        lacks = " ".join(other[:ABBREVIATED] for other in lacked)
        ancestry = Ancestry(committed=committed, depth=len(dates), lacks=lacks)
        return cls(commit=commit, subject=subject, ancestry=ancestry)

    def write(self, folder: Path) -> None:
        write_whole(folder / _FILE, self.model_dump_json(indent=2).encode())

    @classmethod
    def read(cls, folder: Path) -> "Revision | None":
        path = folder / _FILE
        remedy = "Remove it, and collect again: the suite's commit then stands in."
        return parse_line(cls, path.read_bytes(), str(path), FORMAT_VERSION, remedy) if path.exists() else None


def _git(root: Path, *arguments: str) -> str:
    result = subprocess.run(["git", "-C", root, *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise UserError(f"{root}: git says: {result.stderr.strip()}\n  A history needs the commit. Run in a clone.")
    return result.stdout.strip()
