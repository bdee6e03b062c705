"""The Hub's real clients, against a server on this machine that has OpenMathInstruct-2's layout."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from nemo_rl.errors import UserError
from tests.unit.data.test_examples import load, pairs

NAME, COMMIT = "OpenMathInstruct-2", "a" * 40


def parquet(problem):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"problem": problem, "expected_answer": "4"}]), file)
    return file.getvalue()


SHARDS = [f"{split}-0000{n}" for split in ("train", "train_1M", "train_2M") for n in (0, 1)]
FILES = {f"data/{shard}-of-00002.parquet": parquet(shard) for shard in SHARDS}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if "/tree/" in self.path:
            body = json.dumps(
                [{"type": "file", "path": p, "size": len(b), "oid": "0"} for p, b in FILES.items()]
            ).encode()
        elif "/api/" in self.path:
            body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        else:
            body = FILES[self.path.partition(f"{COMMIT}/")[2]]
        self.send_response(200)
        for header in {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": COMMIT,
        }.items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # it has no need of the network
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "prepared")
        yield
        server.shutdown()


def problems(path=None, **source):
    return [row["input"] for row in pairs(load(path, dataset_name=NAME, **source))]


def test_only_the_split_in_use_is_fetched_and_prepared_and_it_is_found_offline(hub, tmp_path, monkeypatch):
    assert problems() == ["train_1M-00000", "train_1M-00001"]
    assert sorted(path.name[:14] for path in tmp_path.rglob("*.parquet")) == problems()
    assert [path.stem.rpartition("-")[2] for path in tmp_path.rglob("*.arrow")] == ["train_1M"]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(problems()) == 2 and len(list(tmp_path.rglob("*.arrow"))) == 1
    with pytest.raises(UserError, match="could not be loaded"):
        problems(split="train_2M")
    next(tmp_path.rglob("*.parquet")).unlink()  # as a download that was cut short
    with pytest.raises(UserError, match="could not be loaded"):
        problems()


def test_slices_clones_and_unknown_splits(hub, tmp_path):
    assert problems(split="train_2M[1:]+train[:1]") == ["train_2M-00001", "train-00000"]
    (clone := tmp_path / "clone" / "data").mkdir(parents=True)
    for name, content in FILES.items():
        (clone.parent / name).write_bytes(content if "1M" in name else b"never read")
    assert problems(clone.parent) == ["train_1M-00000", "train_1M-00001"]
    with pytest.raises(UserError, match="no files data/train_3M-"):
        problems(split="train_3M")
