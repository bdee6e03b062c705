import ast
from typing import get_args

import pytest

from nemo_rl.config.schema.engines import ENGINE_TYPES
from nemo_rl.config.schema.generation import GenerationConfig
from tests.support.recipes import ROOT


def compares_an_engine(source):
    tests = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare | ast.MatchValue)]
    return any(
        (isinstance(node, ast.Constant) and node.value in ENGINE_TYPES)
        or (isinstance(node, ast.Attribute) and node.attr == "backend")
        or (isinstance(node, ast.Name) and node.id in ("VLLM", "EMBEDDED"))
        for test in tests
        for operand in ast.iter_child_nodes(test)
        for node in getattr(operand, "elts", [operand])
    )


@pytest.mark.parametrize("source", ["a == 'vllm'", "a in ('b', 'transformers')", "a.backend != b", "a is VLLM"])
def test_a_comparison_is_found(source):
    assert compares_an_engine(source)


def test_no_source_file_compares_an_engines_name():
    sources = {path: path.read_text() for path in (ROOT / "nemo_rl").rglob("*.py")}
    words = (*ENGINE_TYPES, "backend", "VLLM", "EMBEDDED")
    assert [path for path, text in sources.items() if any(w in text for w in words) and compares_an_engine(text)] == []


def test_every_backend_is_declared():
    assert set(get_args(GenerationConfig.model_fields["backend"].annotation)) == ENGINE_TYPES.keys()
