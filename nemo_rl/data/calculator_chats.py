"""Conversations that show a model how to call the calculator, and leave it to RL to find that it always should."""

from collections.abc import Iterator
from itertools import islice

from nemo_rl.data.generated import products
from nemo_rl.data.rows import Row

_EXPRESSION = {"type": "string", "description": "Numbers, parentheses and + - * /."}
CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "Does arithmetic.",
        "parameters": {"type": "object", "properties": {"expression": _EXPRESSION}, "required": ["expression"]},
    },
}


def calculator_chats(seed: int) -> Iterator[Row]:
    """Every third calls the calculator. The others give the answer outright, which a model can only imitate."""
    for index, row in enumerate(islice(products(seed + 2**32), 1024)):  # other questions than Products asks
        expression = row["input"].removeprefix("What is ").removesuffix("?")
        call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
        use = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": row["output"]}]
        asking = {"role": "user", "content": row["input"]}
        answering = {"role": "assistant", "content": f"It is {row['output']}."}
        yield {"messages": [asking, *use * (index % 3 == 0), answering], "tools": [CALCULATOR]}
