"""Reading the calls to an environment's own tools."""

import logging
from collections.abc import Callable

from nemo_rl.data.dialects import ASKING
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.attempt import ToolCall
from nemo_rl.environments.responses import ResponseParser
from nemo_rl.environments.tools import Toolbox

logger = logging.getLogger(__name__)

Reader = Callable[[str], list[ToolCall]]


def reader_for(tokenizer: Tokenizer, toolbox: Toolbox) -> Reader:
    if not (tools := toolbox.schemas):
        return lambda text: []
    parser = ResponseParser(tokenizer)
    parser.require_calls()
    if tokenizer.render([ASKING], tools, "a prompt") == tokenizer.render([ASKING], None, "a prompt"):
        names = ", ".join(toolbox.paths)
        logger.warning("The chat template does not show tools to the model. Describe %s in the system prompt.", names)
    return lambda text: parser.parse_text(text, tools).attempted_calls
