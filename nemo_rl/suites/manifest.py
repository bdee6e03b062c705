"""One run of a suite: its folder, and `suite.json`, which says what was started there and from which commit."""

import itertools
from dataclasses import asdict, dataclass, fields
from datetime import date, datetime
from pathlib import Path

from nemo_rl.errors import UserError
from nemo_rl.suites.files import read_record, write_record
from nemo_rl.suites.lists import Suite
from nemo_rl.suites.revision import Revision

MANIFEST = "suite.json"
OUTPUT = "output.log"  # in a script's folder: what it printed here, or why the cluster refused it


@dataclass(frozen=True)
class Manifest:
    suite: str
    started: str
    night: str
    commit: str
    subject: str
    gpus: dict[str, int]  # by script

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST).exists():
            raise UserError(f"{folder}: has no {MANIFEST}.\n  Give the folder that `nemo-rl suite run` printed.")
        return cls(**read_record(folder / MANIFEST, *(field.name for field in fields(cls))))


def begin(root: Path, suite: Suite, output: Path, night: date | None) -> Path:
    """Makes a new folder under `output`, so that no run resumes from another's checkpoints."""
    if not suite.scripts:
        raise UserError(f"{suite.path}: lists no script.\n  Add one, as a path from the root of the checkout.")
    suite.require_within_budget()
    for script in suite.scripts:
        script.require_runnable()
    started = datetime.now().astimezone()
    night = night or started.date()
    revision = Revision.of(root)
    folders = (output.resolve() / f"{suite.name}-{night}-{number}" for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    folder.mkdir(parents=True)
    gpus = {script.name: script.gpus for script in suite.scripts}
    manifest = Manifest(suite.name, started.isoformat(), str(night), revision.commit, revision.subject, gpus)
    write_record(folder / MANIFEST, asdict(manifest))
    for script in suite.scripts:
        revision.write(folder / script.name)
    return folder
