from types import SimpleNamespace

import pytest
import torch

from nemo_rl.config import load_config
from nemo_rl.errors import RunError, UserError
from nemo_rl.planning.delta_memory import PREVIOUS_WEIGHTS, copies_by_rank
from nemo_rl.planning.engines import EngineLayout
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.offload import plan_memory
from nemo_rl.planning.plan import make_plan
from nemo_rl.refit import delta, shared_folder
from nemo_rl.refit.delta import BLOCK, DeltaDecoder, DeltaEncoder, apply, encode
from nemo_rl.refit.plan import Destination, choose_senders
from nemo_rl.refit.shared_folder import FolderLink, SharedFolder
from nemo_rl.refit.signals import SignalListener
from tests.support.delta_refits import APART, DELTA, deltas
from tests.support.recipes import TINY, lora, tiny


def random_words(count):
    return torch.randint(-(2**15), 2**15, (count,), dtype=torch.int16)


@pytest.mark.parametrize("count", [1, 2, 3, 100, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 5])
def test_any_change_of_any_bits_is_rebuilt_in_four_bytes_a_word_and_never_more_than_all(count):
    torch.manual_seed(count)
    for share in (0, 0.001, 0.05, 0.49, 0.5, 0.51, 1):
        before, changed = random_words(count), torch.rand(count) < share
        after = before ^ (random_words(count) | 1) * changed
        changes = encode(before, after)
        assert len(changes) == min(count, -(-count // BLOCK) + 2 * changed.sum())
        apply(before, changes)
        assert torch.equal(before, after)


def test_signed_zeros_and_nans_keep_their_bits():
    before = torch.tensor([0.0, -0.0, torch.nan, torch.nan, torch.inf, *[1] * 20]).bfloat16().view(torch.int16)
    after = before.clone()
    after[:2] = before[:2].flip(0)
    after[3] ^= 1  # another NaN; the one before it stays, and is not sent
    changes = encode(before, after)
    apply(before, changes)
    assert len(changes) == 1 + 2 * 3 and torch.equal(before, after)


def test_a_block_in_which_every_word_changed():
    before, after = torch.zeros(4 * BLOCK, dtype=torch.int16), torch.zeros(4 * BLOCK, dtype=torch.int16)
    after[BLOCK : 2 * BLOCK] = 1
    apply(before, encode(before, after))
    assert torch.equal(before, after)


def test_buckets_of_several_chunks_follow_the_sender(monkeypatch):
    monkeypatch.setattr(delta, "CHUNK_BYTES", 50_000)
    torch.manual_seed(0)
    encoder, decoder, buckets = DeltaEncoder(), DeltaDecoder(), [random_words(40_448) for _ in range(2)]
    for refit, share in enumerate([0, 0.01, 0, 1, 0.01]):
        for round_, words in enumerate(buckets):
            words += torch.rand(len(words)) < share
            message = encoder.message(round_, sent := words.view(torch.uint8))
            decoder.fill(round_, got := torch.zeros_like(sent), message)
            assert torch.equal(got, sent) and (len(message) < 0.03 * len(sent)) == (refit > 0 and share < 1)


def test_a_damaged_message_is_refused_or_gives_other_weights():
    torch.manual_seed(0)
    encoder, words = DeltaEncoder(), random_words(38_400)
    first = encoder.message(0, words.view(torch.uint8))
    words[::1500] += 1
    second = encoder.message(0, words.view(torch.uint8))
    got = torch.empty(words.nbytes, dtype=torch.uint8)
    with pytest.raises(RunError, match="belongs to other weights"):
        DeltaDecoder().fill(0, got, second)
    flipped = [second ^ (torch.arange(len(second)) == at).byte() * bit for at in range(len(second)) for bit in (1, 128)]
    for damaged in [*flipped, *(second[:end] for end in range(len(second)))]:
        (decoder := DeltaDecoder()).fill(0, got, first)
        try:
            decoder.fill(0, got, damaged)
        except RunError:
            continue
        assert not torch.equal(got, words.view(torch.uint8))


def test_a_folder_loses_only_our_leftovers_and_a_missing_file_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_folder, "VISIBLE_AFTER_S", 0)
    (tmp_path / "refit_notes").mkdir()
    signals = (listener := SignalListener("127.0.0.1")).address.connect()
    FolderLink(SharedFolder.replacing_earlier(tmp_path), "w", listener.accept()).send(torch.ones(4, dtype=torch.uint8))
    link = FolderLink(SharedFolder.replacing_earlier(tmp_path), "w", signals)
    assert [path.name for path in tmp_path.iterdir()] == ["refit_notes"]
    with pytest.raises(RunError, match=r"w\.0\.delta: No such file"):
        link.receive()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (deltas(), "Colocated engines"),
        ([*deltas(), *APART, *lora()], "Under LoRA"),
        ([*deltas(), *APART, "grpo.rollout_dumps.read_dir=d"], "no engines"),
        ([*deltas(), *APART, "grpo.rollout_dumps={write_dir:d,generate_only:true}"], "only generates"),
        ([*deltas(), *APART, "cluster.in_process=true"], "One process"),
        ([f"{DELTA}.shared_dir=d", *APART], "no effect while"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(overrides, cause):
    with pytest.raises(UserError, match=cause):
        load_config(TINY, overrides)


@pytest.mark.parametrize(("ranks", "replicas", "size"), [(1, 3, 2), (8, 1, 2), (4, 4, 2), (6, 2, 4), (7, 3, 1)])
def test_the_memory_plan_has_the_senders_that_a_refit_chooses(ranks, replicas, size):
    senders = choose_senders([Destination("w", "cpu")] * (replicas * size), ["cpu"] * ranks, colocated=False)
    kept = [len({w % size for w, sender in enumerate(senders) if sender == rank}) for rank in range(ranks)]
    plan = SimpleNamespace(policy=SimpleNamespace(ranks=ranks), engines=EngineLayout(replicas, 1, size))
    assert copies_by_rank(plan) == kept


@pytest.mark.parametrize(
    ("cluster", "copies"),
    [
        (["policy.generation.cpu_replicas=2"], 1 + 2),
        (["cluster={num_nodes:2,gpus_per_node:2}", "policy.generation.colocated.resources.num_nodes=1"], 2),
    ],
)
def test_check_counts_the_previous_weights_on_the_host(cluster, copies):
    configs = [tiny(*APART, *cluster, *own) for own in ([], deltas())]
    full, with_deltas = (plan_memory(config, make_plan(config), GPUS["H100"]) for config in configs)
    assert PREVIOUS_WEIGHTS not in full.node and with_deltas.node[PREVIOUS_WEIGHTS] == copies * full.engine.refit_bytes
