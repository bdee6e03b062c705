"""Hydra's override parser, rebuilt from its parts: `OverridesParser` refuses `é`, and reads the name `1.10` as 1.1."""

from typing import Any

from hydra.core.override_parser.overrides_parser import create_functions
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.grammar.gen.OverrideLexer import CommonTokenStream, InputStream, OverrideLexer  # type: ignore[attr-defined]
from hydra.grammar.gen.OverrideParser import OverrideParser

from nemo_rl.config.scalars import as_typed


def parse_override(text: str) -> Override | None:
    """None if the text is not an override."""
    stream = InputStream(text)
    # The lexer looks at these codes, and takes a token's text from the original.
    stream.data = [code if code < 128 or not chr(code).isprintable() else ord("x") for code in stream.data]
    lexer = OverrideLexer(stream)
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
    """The dotted key that a value is assigned to, or None for an argument of a function such as `range`."""
    names: list[str] = []
    while not isinstance(node := node.parentCtx, OverrideParser.OverrideContext):
        if isinstance(node, OverrideParser.FunctionContext) and node.ID().getText() != "choice":
            return None
        if isinstance(node, OverrideParser.DictKeyValuePairContext):
            names.append(node.dictKey().getText().strip())
        elif isinstance(node, OverrideParser.ListContainerContext):
            names.append("0")
    return ".".join([node.key().getText(), *reversed(names)])
