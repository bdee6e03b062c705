"""Hydra's parser of overrides, changed so that it takes any alphabet and leaves values as they were typed."""

from typing import Any

from antlr4 import CommonTokenStream, InputStream
from hydra.core.override_parser.overrides_parser import create_functions
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser

from nemo_rl.config.scalars import as_typed


def parse_override(text: str) -> Override | None:
    """None if it is not one."""
    letters = InputStream(text)
    # The lexer looks at these codes, and takes a token's text from the original.
    letters.data = [code if code < 128 or not chr(code).isprintable() else ord("x") for code in letters.data]
    lexer = OverrideLexer(letters)
    parser = OverrideParser(CommonTokenStream(lexer))
    for stage in (lexer, parser):
        stage.removeErrorListeners()
        stage.addErrorListener(HydraErrorListener())
    try:
        override: Override = _Visitor(create_functions()).visit(parser.override())
        override.input_line = text
        override.validate()
    except (HydraException, RecursionError, ValueError):
        return None
    return override


class _Visitor(HydraOverrideVisitor):
    def visitPrimitive(self, ctx: Any) -> Any:
        value = super().visitPrimitive(ctx)
        key = _key_of(ctx) if isinstance(value, int | float) else None
        return value if key is None else as_typed(key, ctx.getText().strip(), value)  # type: ignore[arg-type]


def _key_of(node: Any) -> str | None:
    """None for an argument of a function such as `range`."""
    names: list[str] = []
    while not isinstance(node := node.parentCtx, OverrideParser.OverrideContext):
        if isinstance(node, OverrideParser.FunctionContext) and node.ID().getText() != "choice":
            return None
        if isinstance(node, OverrideParser.DictKeyValuePairContext):
            names.append(node.dictKey().getText().strip())
        elif isinstance(node, OverrideParser.ListContainerContext):
            names.append("0")
    return ".".join([node.key().getText(), *reversed(names)])
