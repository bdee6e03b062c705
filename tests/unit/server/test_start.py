"""What `nemo-rl serve` refuses before anything is loaded."""

import pytest

from nemo_rl.cli.serve import serve
from nemo_rl.errors import UserError
from nemo_rl.runtime.http import listening, owner_of, url_of
from nemo_rl.server.keys import read_keys
from tests.support.recipes import TINY, lora

ONE, TWO = "tml-" + "1" * 16, "tml-" + "Z" * 40


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text(ONE)
    return tmp_path / "keys"


@pytest.mark.parametrize("text", [f"{ONE}\n{TWO}", f"\ufeff{ONE}\r\n\r\n  {TWO}\t# Ada\r\n", f"# keys\r{ONE}\r{TWO}\r"])
def test_a_key_file_is_read_as_any_editor_saves_it(keys, text):
    keys.write_bytes(text.encode())
    found = read_keys(keys)
    assert found == {owner_of(ONE), owner_of(TWO)} and len(found) == 2
    assert not found & {owner_of(other) for other in ("", ONE[:-1], TWO.lower(), owner_of(ONE))}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n# none\n", "holds no key"),
        (f"{ONE}\n\ntml-secret".encode(), "keys:3: a key is tml-"),
        (f"{ONE},{TWO}".encode(), "keys:1: a key is tml-"),
        (ONE.encode("utf-16"), "not UTF-8"),
        (b"\n" * (2 << 20), "larger than 1 MiB"),
        (None, "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_key_file_is_refused_without_showing_a_key(keys, content, message):
    keys.write_bytes(content) if content else keys.unlink()
    with pytest.raises(UserError, match=message) as caught:
        read_keys(keys)
    assert ONE not in str(caught.value) and "secret" not in str(caught.value)


def test_a_recipe_without_lora_and_a_port_in_use_are_refused(keys):
    with pytest.raises(UserError, match="only LoRA adapters"):
        serve(TINY, keys)
    with listening("127.0.0.1", 0, "") as taken, pytest.raises(UserError, match=r"in use.*\n  Choose a free --port"):
        serve(TINY, keys, lora(), port=int(url_of(taken).rpartition(":")[2]))
