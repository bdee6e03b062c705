import shutil

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def launch(playwright):
    """The system's Chromium, with none of its own connections. Playwright turns the sandbox off itself."""
    chromium = shutil.which("chromium")
    assert chromium, "There is no chromium on PATH; .ci/install-browser installs it."
    return playwright.chromium.launch(executable_path=chromium, args=_FLAGS, timeout=300_000)
