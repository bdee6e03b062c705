"""`run.json` in a log folder: what makes a resumed launch the same run to its loggers."""

import os
import secrets
from pathlib import Path

from pydantic import BaseModel, Field

from nemo_rl.files import write_whole
from nemo_rl.tracking.stored import parse_line

FORMAT_VERSION = 1


class Identity(BaseModel):
    """The stored format of run.json."""

    format_version: int
    first_launch: str = Field(pattern=r"^exp_\d+$")
    wandb_id: str
    wandb_next_step: int = 0  # offline, there is no server to ask

    @classmethod
    def new(cls, launch: Path) -> "Identity":
        wandb_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        return cls(format_version=FORMAT_VERSION, first_launch=launch.name, wandb_id=wandb_id)

    @classmethod
    def read(cls, log_dir: Path, name: str = "run.json") -> "Identity | None":
        path, remedy = log_dir / name, "Remove it: the loggers then start a new run, with every step so far."
        return parse_line(cls, path.read_bytes(), str(path), FORMAT_VERSION, remedy) if path.exists() else None

    def save(self, log_dir: Path) -> None:
        write_whole(log_dir / "run.json", self.model_dump_json().encode())
