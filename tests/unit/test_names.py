"""A search for a name finds one thing."""

import ast
from collections import Counter

from tests.support.recipes import ROOT


def test_no_class_name_is_used_twice():
    modules = [ast.parse(path.read_text()) for path in (ROOT / "nemo_rl").rglob("*.py")]
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
