"""Samples and prompts as a person reads them. Every line of a text is indented, so none can pass for a heading."""

from typing import Any

from nemo_rl.tracking.digest import shortened
from nemo_rl.tracking.sample_search import Match
from nemo_rl.tracking.terminal import printable

_LABEL = 12  # columns


def sample_text(match: Match, whole: bool) -> str:
    sample = match.sample
    named = ", ".join(f"{name} {_number(value)}" for name, value in sample.components.items())
    facts = [
        "reward failed" if sample.reward is None else f"reward {_number(sample.reward)}" + f" ({named})" * bool(named),
        sample.advantage is not None and f"advantage {sample.advantage:+.3g}",
        sample.solved is not None and ("solved" if sample.solved else "unsolved"),
        sample.length is not None and _counted(sample.length, "token"),
        sample.finish_reason == "length" and "truncated",
        sample.passed_over and "passed over by dynamic sampling",
    ]
    texts = [("prompt", sample.prompt), ("gold", sample.gold)]
    for message in sample.messages or [{"role": "response", "content": sample.response}]:
        texts.append(("branch", message.get("branch")))
        texts.append((str(message.get("role")), str(message.get("content"))))
        if message.get("reward") is not None:
            texts.append(("turn reward", _number(message["reward"])))
    texts += [*(sample.extras or {}).items(), ("error", sample.error)]
    heading = _line(str(match.file), sample.dataset, sample.row or f"group {sample.group}")
    return "\n".join([heading, f"  {_line(*facts)}", *_blocks(texts, whole)])


def prompt_text(prompt: dict[str, Any], solved: bool, whole: bool) -> str:
    first, last = prompt["first_step"], prompt["last_step"]
    heading = _line(
        prompt["dataset"],
        prompt["row"],
        f"{prompt['responses'] * solved} of {prompt['responses']} solved",
        prompt["errors"] and _counted(prompt["errors"], "failed reward"),
        first is not None and (f"step {first}" if first == last else f"steps {first} to {last}"),
    )
    return "\n".join([heading, *_blocks([("prompt", prompt["prompt"]), ("gold", prompt["gold"])], whole)])


def _line(*parts: object) -> str:
    return printable(" | ".join(str(part) for part in parts if part)).replace("\n", r"\n")


def _blocks(texts: list[tuple[str, str | None]], whole: bool) -> list[str]:
    indent = "\n" + " " * (_LABEL + 3)
    return [
        f"  {_line(label):<{_LABEL}} " + printable(text if whole else shortened(text)).replace("\n", indent)
        for label, text in texts
        if text is not None
    ]


def _number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, int | float) else str(value)


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
