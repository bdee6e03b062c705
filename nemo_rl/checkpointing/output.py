"""Writing an export's folder and its sharded safetensors, with one file in memory at a time."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl.errors import RunError, UserError
from nemo_rl.models.fp8 import SCALE

Tensors = Iterable[tuple[str, Tensor]]


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a draft, whose files reach `target` only once all are written.

    An empty folder is filled and not replaced, as it may be a mount point or someone's working directory.
    """
    try:
        real = target.resolve()
        if (exists := real.exists()) and (not real.is_dir() or any(real.iterdir())):
            raise UserError(f"{target} exists and is not empty.\n  Name a new folder.")
        real.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=real if exists else real.parent, prefix="tmp_export_")
    except (OSError, RuntimeError) as error:  # the latter is for a loop of links
        raise UserError(f"{target} cannot be written ({error}).\n  Name another folder.") from None
    with scratch:
        try:
            (draft := Path(scratch.name) / "model").mkdir()
            yield draft
        except (OSError, SafetensorError) as error:
            raise RunError(f"The export to {target} failed, and left nothing there: {error}") from None
        for file in draft.rglob("*.safetensors"):  # safetensors makes its files private
            shutil.copymode(next(file.parent.glob("*config.json")), file)
        if not exists:
            draft.rename(real)
            return
        for path in sorted(draft.iterdir(), key=lambda p: p.name.endswith("config.json")):  # loaders start at a config
            path.rename(real / path.name)


def write_safetensors(folder: Path, tensors: Tensors, file_bytes: int) -> list[str]:
    """Writes shards of about `file_bytes` and their index, and returns the tensors' names."""
    files: list[list[str]] = []
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        save_file(shard, folder / str(len(files)), {"format": "pt"})
        files.append(list(shard))
        shard.clear()

    total = flushed = 0
    for name, tensor in tensors:
        # Some loaders want scales in the same file as their matrix.
        if shard and total + tensor.nbytes > flushed + file_bytes and not name.endswith((SCALE, "_scale", "_shape")):
            flush()
            flushed = total
        shard[name] = tensor
        total += tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, names in enumerate(files):
        file = (folder / str(index)).rename(folder / f"model-{index + 1:05d}-of-{len(files):05d}.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))
    return list(weight_map)
