"""The manual's links, and the source's references to it, lead somewhere."""

import re

from nemo_rl.config import load_config
from nemo_rl.config.metrics import training_metrics
from tests.support.recipes import ROOT

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]
FOLDERS = ("nemo_rl", "tests", "benchmarks", "examples", "tools", "docker", ".ci")


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, origin):
    name, _, anchor = link.partition("#")
    target = origin.parent / name if name else origin
    return target.exists() and (not anchor or anchor in anchors(target))


def test_relative_links_and_anchors_exist():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    assert len(links) > len(PAGES)
    assert [f"{page.name}: {link}" for page, link in links if not exists(link, page)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in readme] == []


def test_pages_that_the_source_names_exist():
    paths = [ROOT / "ray.sub", *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    sources = [path for path in paths if path.is_file() and path.suffix in ("", ".py", ".sh", ".env", ".sub", ".yaml")]
    pattern = re.compile(rb"\bdocs/[\w-]+\.md(?:#[\w-]+)?")
    links = [(path, link.decode()) for path in sources for link in pattern.findall(path.read_bytes())]
    assert links
    assert [f"{path}: {link}" for path, link in links if not exists(link, ROOT / "README.md")] == []


def test_source_files_that_the_pages_name_exist():
    names = [(page, name) for page in DOCS for name in re.findall(r"[` ](\w+/[\w/]+\.py)\b", prose(page))]
    assert names
    roots = (ROOT, ROOT / "nemo_rl")
    assert [f"{page.name}: {name}" for page, name in names if not any((root / name).exists() for root in roots)] == []


def test_the_metrics_page_has_every_training_metric():
    page = (ROOT / "docs/metrics.md").read_text()
    recipes = [f"grpo-glm5.2-tiny-1n0g-megatron{variant}" for variant in ("", "-async")]
    names = {name for recipe in recipes for name in training_metrics(load_config(recipe, []))}
    assert {name for name in names if f"`{re.sub('_(min|max)$', '', name)}`" not in page} == set()
