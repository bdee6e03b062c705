import os
import re
from pathlib import Path

import torch

import nemo_rl
from nemo_rl.refit.transports import SharedBuffer

# What conda-forge's Python 3.12 lacks, since it is built against an old C library.
OPTIONAL = re.compile(
    r"""(os\.|from\ os\ import\ .*)(memfd_create|pidfd_open|copy_file_range|P_PIDFD|MFD_|RWF_|CLONE_NEW)
    | \b(pidfd_send_signal|MADV_FREE|EPOLLEXCLUSIVE|F_\w*SEAL\w*|TCP_(NOTSENT_LOWAT|FASTOPEN_\w+)|SO_INCOMING_CPU)\b""",
    re.VERBOSE,
)


def test_the_source_needs_nothing_that_some_builds_of_python_lack():
    files = Path(nemo_rl.__file__).parent.rglob("*.py")
    assert not [(file.name, found[0]) for file in files if (found := OPTIONAL.search(file.read_text()))]


def test_a_buffer_is_shared_without_pythons_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    buffer, shared = SharedBuffer.create(100, cpu := torch.device("cpu"))
    buffer.fill_(7)
    assert shared.open(cpu).tolist() == [7] * 100
