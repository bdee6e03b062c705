"""How long a data file takes to reach its first prompt, and in how much memory, beside `datasets.load_dataset`.

uv run python benchmarks/data.py [--rows 500000 5000000] [--formats jsonl csv ...]

Each figure is from a new process, with an empty cache, and leaves out the imports. A twentieth of the prompts is held
out. A figure counts only if the rows that are read back are those that were written.
"""

import argparse
import csv
import gc
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

FORMATS = ("jsonl", "jsonl.gz", "json", "csv", "parquet", "chat.jsonl", "chat.parquet")


def question(number: int) -> str:
    return f"A shop sold {number} pens in May, and {number % 97} more in June. How many pens did it sell in June?"


def rows(count: int, as_chat: bool) -> Iterator[dict[str, Any]]:
    for number in range(count):
        prompt = [{"role": "user", "content": question(number)}] if as_chat else question(number)
        yield {"id": str(number), "input": prompt, "output": str(number + number % 97)}


def write(path: Path, count: int) -> None:
    own = rows(count, ".chat." in path.name)
    if path.suffix == ".parquet":
        table = pyarrow.concat_tables(pyarrow.Table.from_pylist(list(part)) for part in batched(own, 100_000))
        pyarrow.parquet.write_table(table, path)
        return
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["id", "input", "output"])
            csv.writer(file).writerows(row.values() for row in own)
        elif path.suffix == ".json":
            file.writelines(("," if number else "[") + json.dumps(row) + "\n" for number, row in enumerate(own))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in own)


def megabytes(name: str) -> float:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(reader: str, path: Path, count: int) -> str:
    import datasets

    from nemo_rl.config import load_config
    from nemo_rl.data.examples import load_examples
    from nemo_rl.data.prompts import PromptStream

    config = load_config("grpo_math_1B", ["~data", f"data.train={{data_path:'{path}',split_validation_size:0.05}}"])
    gc.set_threshold(200_000)  # as the command line does
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start, processor = megabytes("VmRSS"), time.perf_counter(), time.process_time()
    if reader == "nemo-rl":
        splits = load_examples(config)
        stream = PromptStream(splits.train, lambda example: np.zeros(1, np.int32), 1, shuffle_seed=0)
        found = len(splits.train) + len(splits.validation)
        drawn = [(prompt.example.row["id"], prompt.example.messages) for prompt in stream.take(1000)]
    else:
        kind = re.search("json|csv|parquet", path.name)[0]
        parts = datasets.load_dataset(kind, data_files=str(path), split="train").train_test_split(0.05, seed=0)
        found = sum(map(len, parts.values()))
        drawn = [(row["id"], row["input"]) for row in parts["train"].select(range(1000))]
    figures = time.perf_counter() - start, time.process_time() - processor, megabytes("VmHWM") - before
    assert found == count and all(question(int(number)) in str(prompt) for number, prompt in drawn)
    return "{:.1f} s, {:.1f} s, {:.0f} MB".format(*figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500_000, 5_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--readers", nargs="+", choices=["nemo-rl", "datasets"], default=["nemo-rl", "datasets"])
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(measure(arguments.readers[0], arguments.measure, arguments.rows[0]))
        return
    print("Time, processor time, and growth of the peak resident memory")
    print(f"| Format | Rows | File | {' | '.join(arguments.readers)} |")
    for suffix in arguments.formats:
        for count in arguments.rows:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"rows.{suffix}"), count)
                quiet = {"HF_HOME": folder, "HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
                command = [sys.executable, __file__, "--measure", str(path), "--rows", str(count), "--readers"]
                figures = [
                    subprocess.check_output([*command, reader], env=os.environ | quiet, text=True).strip()
                    for reader in arguments.readers
                ]
                size = path.stat().st_size / 1e6
                print(f"| {suffix} | {count:,} | {size:.0f} MB | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
