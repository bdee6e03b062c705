import io
import itertools
import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp

from nemo_rl.checkpointing import block, index, tensors
from nemo_rl.checkpointing.tensors import DamagedCheckpoint, Piece, StoredTensors, staged, write_index, write_pieces
from tests.support.saving import Trap

KEYS = ["w", "w.1", "w.10", "w.1.b", "w!", "a", 'quoted"', "é"]  # some start as others do


def boxes(rng, key, whole):
    cuts = [sorted({0, size, *rng.choices(range(size), k=rng.randrange(3))}) for size in whole.shape]
    for box in itertools.product(*map(itertools.pairwise, cuts)):
        region = tuple(slice(*axis) for axis in box)
        yield Piece(key, tuple(whole.shape), tuple(start for start, _ in box), whole[region])


def save(folder, rng, ranks=3):
    generator, wholes, shares = torch.Generator().manual_seed(rng.randrange(99)), {}, [[] for _ in range(ranks)]
    for key in KEYS:
        shape = [rng.randint(1, 13) for _ in range(rng.randint(1, 3))]
        wholes[key] = torch.randn(shape, generator=generator).to(rng.choice([torch.float32, torch.bfloat16]))
        for piece in boxes(rng, key, wholes[key]):
            rng.choice(shares).append(piece)
    shares = [staged(share) if rng.random() < 0.5 else share for share in [*shares, []]]
    write_index(folder, [file for rank, share in enumerate(shares) for file in write_pieces(folder, rank, share)])
    return wholes


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("seed", range(6))
def test_whatever_boxes_were_written_any_others_read_back_here_and_in_torchs_loader(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tensors, "BLOCK_BYTES", 200)
    wholes = save(tmp_path, rng := random.Random(seed))
    assert set(StoredTensors(tmp_path).blocks) == set(KEYS)
    for key, whole in wholes.items():
        stored, copy = StoredTensors(tmp_path, {key, "w.", "~"}), torch.zeros_like(whole)
        for piece in boxes(rng, key, copy):
            stored.read_into(piece)
        assert list(stored.blocks) == [key] and torch.equal(copy, whole)
    theirs = {key: torch.zeros_like(whole) for key, whole in wholes.items()}
    dcp.load(theirs, checkpoint_id=tmp_path, no_dist=True)
    assert all(torch.equal(theirs[key], wholes[key]) for key in KEYS)


def test_a_rank_parses_only_its_own_blocks_and_the_driver_none(tmp_path, monkeypatch):
    pieces = [Piece(f"w{number}", (1,), (0,), torch.ones(1)) for number in range(50)]
    files, parsed = write_pieces(tmp_path, 0, pieces), []
    monkeypatch.setattr(index, "Block", lambda *fields: parsed.append(fields[0]) or block.Block(*fields))
    write_index(tmp_path, files)
    StoredTensors(tmp_path)
    StoredTensors(tmp_path, ["w3", "w40"])
    assert parsed == ["w3", "w40"]


def test_a_view_is_written_without_the_rest_of_its_buffer(tmp_path):
    (file,) = write_pieces(tmp_path, 0, [Piece("w", (4,), (0,), torch.zeros(1 << 20)[8:12])])
    assert file.size < 4096


def test_a_staged_piece_keeps_its_values_while_training_goes_on():
    (copy,) = staged([Piece("w", (3,), (0,), weights := torch.ones(3))])
    weights += 1
    assert copy.data.tolist() == [1, 1, 1]


@pytest.mark.parametrize("rows", [[0], [1], [0, 1, 1]])
def test_pieces_that_do_not_tile_are_not_indexed(tmp_path, rows):
    pieces = [[Piece("w", (2,), (row,), torch.ones(1))] for row in rows]
    with pytest.raises(AssertionError, match="do not tile"):
        write_index(tmp_path, [file for rank, own in enumerate(pieces) for file in write_pieces(tmp_path, rank, own)])


def test_no_flipped_bit_or_lost_end_goes_unnoticed(tmp_path):
    wholes = save(tmp_path, rng := random.Random(0), ranks=1)
    for name in ["index.jsonl", "summary.json", "__0_0.distcp"] * 20:
        damaged = bytearray(original := (tmp_path / name).read_bytes())
        place = rng.randrange(len(original))
        damaged[place] ^= 1 << rng.randrange(8)
        (tmp_path / name).write_bytes(damaged if rng.random() < 0.7 else original[:place])
        try:
            stored = StoredTensors(tmp_path)
            read = {key: stored.read(key) for key in stored.blocks}
        except DamagedCheckpoint:
            pass
        else:  # a size that has become smaller harms nothing
            assert name == "summary.json" and all(torch.equal(read[key], wholes[key]) for key in KEYS)
        (tmp_path / name).write_bytes(original)


def test_a_rank_that_misses_a_file_says_so(tmp_path):
    save(tmp_path, random.Random(0), ranks=1)
    (tmp_path / "__0_0.distcp").unlink()
    with pytest.raises(DamagedCheckpoint, match=r"__0_0\.distcp is missing"):
        StoredTensors(tmp_path, ["w"]).read("w")


def test_a_full_disk_is_reported_as_one(tmp_path):
    (tmp_path / "__0_0.distcp").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        write_pieces(tmp_path, 0, [Piece("w", (1 << 16,), (0,), torch.ones(1 << 16))])


def test_nothing_in_a_checkpoint_can_run_code(tmp_path, monkeypatch):
    trap, blob = Trap(tmp_path / "ran"), io.BytesIO()
    torch.save(trap, blob)
    monkeypatch.setattr(torch, "save", lambda value, file: file.write(blob.getvalue()))
    write_index(tmp_path, write_pieces(tmp_path, 0, [Piece("w", (1,), (0,), torch.ones(1))]))
    (tmp_path / ".metadata").write_bytes(pickle.dumps(trap))
    with pytest.raises(DamagedCheckpoint, match="other than tensors"):
        StoredTensors(tmp_path).read("w")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_blocks_storage_is_described_as_torchs_own_writer_describes_it(tmp_path):
    """The description is a private class of torch's, so this fails if torch moves or changes it."""
    (tmp_path / "ours").mkdir()
    write_index(tmp_path / "ours", write_pieces(tmp_path / "ours", 0, [Piece("w", (3,), (0,), torch.ones(3))]))
    dcp.save({"w": torch.ones(3)}, checkpoint_id=tmp_path / "theirs", no_dist=True)
    ours, theirs = (
        dcp.FileSystemReader(tmp_path / name).read_metadata().storage_data[dcp.metadata.MetadataIndex("w", [0])]
        for name in ("ours", "theirs")
    )
    assert type(ours) is type(theirs) and vars(ours) == vars(theirs)
