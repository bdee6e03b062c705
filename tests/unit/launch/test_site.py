import pytest

from nemo_rl.errors import UserError
from nemo_rl.launch.site import MAX_BYTES, load_site, minutes_of

PROFILE = "account: 0123\ntime: 4:00:00\n\ncontainer: a.sqsh\nmounts: /a:/a\nsbatch: [--qos=high]\nenv: {A: 1e-6}\n"


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("1:01", 2), ("4:00:00", 240), ("1-2", 1560), ("1-0:30", 1470), ("1-00:00:30", 1441)],
)
def test_times_are_read_as_slurm_reads_them(time, minutes):
    assert minutes_of(time) == minutes


@pytest.mark.parametrize("saved", [PROFILE.encode(), PROFILE.replace("\n", "\r\n").encode("utf-8-sig")])
def test_values_stay_as_typed_and_options_go_over_them(tmp_path, saved):
    (file := tmp_path / "site.yaml").write_bytes(saved)
    site = load_site(file, partition="gpu", account=None, container="b.sqsh", sbatch=["--qos=low"])
    assert (site.account, site.time, site.partition, site.container) == ("0123", "4:00:00", "gpu", "b.sqsh")
    assert (site.mounts, site.sbatch, site.env) == (("/a:/a",), ("--qos=high", "--qos=low"), {"A": "1e-6"})


def test_the_profile_at_home_is_found_and_may_be_absent(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_site().account == ""
    (tmp_path / ".config" / "nemo-rl").mkdir(parents=True)
    (tmp_path / ".config" / "nemo-rl" / "site.yaml").write_text("account: team")
    assert load_site().account == "team"
    with pytest.raises(UserError, match=r"other\.yaml: cannot be read"):
        load_site(tmp_path / "other.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("time: 5\npartion: a", r"site.yaml:2: partion\n.*Did you mean partition"),
        ("partion:", "Did you mean partition"),
        ("time: 5\ntime: 6", r"site.yaml:2: time\n.*already set"),
        ("time: 4h", "H:MM:SS"),
        ("time: 0", "above 0"),
        ("sbatch: [--nodes=4]", "would undo"),
        ("sbatch: [--qos high]", "not one option"),
        ("env: {HF_TOKEN: x}", "Export it in your shell"),
        ("env: {HFTOKEN: x}", "Export it in your shell"),
        ("env: {HF_HOME: $SCRATCH/hf}", "SCRATCH is not replaced"),
        ("snapshots: $HOME/snapshots", "HOME is not replaced"),
        ("env: {a;b: x}", "not a variable's name"),
        ("env: {MOUNTS: x}", "nemo-rl sets MOUNTS"),
        ("mounts: /a:/a", "no container"),
        ("format_version: 2", "Upgrade"),
        ("- account", "holds no keys"),
        ("account: [", "cannot be read"),
        ("- " * 1500, "cannot be read"),
        ("#" * (MAX_BYTES + 1), "larger than 64 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(tmp_path, text, expected):
    (file := tmp_path / "site.yaml").write_text(text)
    with pytest.raises(UserError, match=expected):
        load_site(file)
