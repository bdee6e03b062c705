import hashlib
import logging
import shutil

import pytest

from nemo_rl.errors import UserError
from nemo_rl.launch.prepare import check_environment, fetch_inputs, unmet
from nemo_rl.launch.site import Site
from nemo_rl.planning.plan import make_plan
from tests.support.recipes import on_checkpoint, tiny


def test_a_flipped_bit_in_downloaded_weights_is_found(checkpoints, tmp_path, caplog, monkeypatch):
    folder = shutil.copytree(checkpoints["vllm-dense"], tmp_path / "model")
    for file in list(folder.glob("*.safetensors")):  # as the Hub's cache keeps them
        blob = file.rename(tmp_path / hashlib.sha256(file.read_bytes()).hexdigest())
        file.symlink_to(blob)
    config = tiny(*on_checkpoint(folder))
    monkeypatch.setattr(logging.getLogger("nemo_rl"), "propagate", True)
    with caplog.at_level(logging.INFO, "nemo_rl"):
        fetch_inputs(config, make_plan(config).model, checksums=True)
    assert "SHA-256 matched" in caplog.text and "matched for 0" not in caplog.text
    whole = blob.read_bytes()
    blob.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(UserError, match=f"damaged: {blob}"):
        fetch_inputs(config, make_plan(config).model, checksums=True)


def test_missing_and_wrong_packages_are_named():
    wrong = unmet(["pytest>=1", "pytest<1", "no-such-package", "no-such-package; extra == 'more'"])
    assert wrong == [f"pytest<1 (it has {pytest.__version__})", "no-such-package (it has none)"]


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        (Site(container="/no/image.sqsh"), "no container image"),
        (Site(container="registry#image", mounts=("/tmp:/tmp,tmpfs:/a,/no/data:/data",)), "/no/data is to be mounted"),
        (Site(python="/other/python"), "jobs run /other/python"),
    ],
)
def test_a_site_whose_jobs_could_not_start_is_refused(site, expected):
    with pytest.raises(UserError, match=expected):
        check_environment(tiny(), site)
