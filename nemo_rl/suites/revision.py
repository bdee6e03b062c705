"""The commit that a script runs, and its place among the clone's other commits: `revision.json` in its folder."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.errors import UserError
from nemo_rl.suites.files import read_record, write_record
from nemo_rl.tracking.history import ABBREVIATED, UNCOMMITTED, Ancestry

_FILE = "revision.json"
_LACKED_FOR_SECONDS, _MOST_LACKED = 30 * 86400, 500


@dataclass(frozen=True)
class Revision:
    commit: str
    subject: str
    ancestry: Ancestry | None

    @classmethod
    def of(cls, root: Path) -> "Revision":
        commit, _, subject = _git(root, "log", "-1", "--no-show-signature", "--format=%H %s").partition(" ")
        if _git(root, "status", "--porcelain", "--untracked-files=no"):
            subject += UNCOMMITTED
        dates = _git(root, "log", "--no-show-signature", "--format=%ct", commit, "--").split()
        committed, lacked = max(map(int, dates)), []
        if _git(root, "rev-parse", "--is-shallow-repository") == "false":  # or its ancestors would seem to be lacking
            limits = f"--max-age={max(committed - _LACKED_FOR_SECONDS, 0)}", f"--max-count={_MOST_LACKED}"
            lacked = _git(root, "rev-list", *limits, "--branches", "--remotes", f"^{commit}", "--").split()
        lacks = " ".join(own[:ABBREVIATED] for own in lacked)
        return cls(commit, subject, Ancestry(committed=committed, depth=len(dates), lacks=lacks))

    def write(self, folder: Path) -> None:
        write_record(folder / _FILE, vars(self) | {"ancestry": self.ancestry and self.ancestry.model_dump()})

    @classmethod
    def read(cls, folder: Path) -> "Revision | None":
        if not (folder / _FILE).exists():
            return None
        record = read_record(folder / _FILE, "commit", "subject", "ancestry")
        return cls(record["commit"], record["subject"], Ancestry(**record["ancestry"]))


def _git(root: Path, *arguments: str) -> str:
    result = subprocess.run(["git", "-C", root, *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise UserError(f"{root}: git says: {result.stderr.strip()}\n  A history needs the commit. Run in a clone.")
    return result.stdout.strip()
