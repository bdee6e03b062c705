import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from nemo_rl.checking.data import check_data, is_local
from nemo_rl.checking.diagnosis import Diagnosis, Subject
from nemo_rl.checking.functions import FunctionReport, check_functions
from nemo_rl.checking.suggestions import Search
from nemo_rl.checking.text import paragraphs
from nemo_rl.checking.verdict import Verdict, judge
from nemo_rl.cli.options import ConfigOption, Overrides
from nemo_rl.config import Config
from nemo_rl.config.problems import Problem
from nemo_rl.config.resolved import as_yaml, sources
from nemo_rl.config.secrets import with_no_secret
from nemo_rl.distributed.network import NO_REPORTING
from nemo_rl.errors import UserError
from nemo_rl.planning.hardware import gibibytes, gpu_named, gpu_problems
from nemo_rl.planning.timing.step import step_time
from nemo_rl.planning.timing.work import SampleLengths
from nemo_rl.tracking.terminal import printable


def check(
    overrides: Overrides = None,
    config: ConfigOption = "grpo_math_1B",
    gpu: Annotated[str, typer.Option(help="A100, H100, H200, B200, GB200, or a size such as 48GB.")] = "H100",
    host_memory: Annotated[str | None, typer.Option(help="A node's RAM, such as 1TB. Default: typical.")] = None,
    data: Annotated[bool, typer.Option("--data", help="Read and tokenise the data too.")] = False,
    suggest: Annotated[bool, typer.Option("--suggest", help="List the layouts that fit the cluster.")] = False,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, help="A usual prompt, for the predicted time.")] = None,
    response_tokens: Annotated[int | None, typer.Option(min=1, help="A usual response. Default: the longest.")] = None,
    resolved: Annotated[bool, typer.Option("--resolved", help="Print the final config and its sources.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Find a recipe's mistakes, and estimate what it needs, with no GPU and no weights."""
    os.environ.update(NO_REPORTING)
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it would report that torch is missing
    subject, card = Subject(config, overrides or ()), gpu_named(gpu)
    complaint = f"--host-memory {host_memory}: not a size.\n  Write it as 512GB or 2TB."
    host = gibibytes(host_memory, complaint) if host_memory else None
    try:
        with _without_torch():
            verdict = judge(subject, card, host)
    except UserError as error:  # the file cannot be read
        if not as_json:
            raise
        cause, _, remedy = str(error).partition("\n")
        verdict = Verdict(Diagnosis([Problem("", cause, remedy.strip())], {}))

    recipe, model = verdict.diagnosis.recipe, verdict.diagnosis.model
    if recipe:
        verdict.add_problems(check_functions(recipe))
        verdict.add_problems(FunctionReport(list(gpu_problems(recipe.config, card))))
    # Which tokens are trained is the first thing to check in SFT, so rows on this machine are always read.
    data = data or bool(recipe and recipe.config.offline and not verdict.diagnosis.errors and is_local(recipe.config))
    if data and recipe and not any(map(recipe.is_invalid, ("data", "policy.tokenizer"))):
        with _without_torch():
            verdict.add(check_data(recipe.config, model))
    elif data:
        verdict.skipped.append("The data, until its keys are mended.")
    lengths = _lengths(recipe.config, verdict.data or {}, prompt_tokens, response_tokens) if recipe else None
    if recipe and lengths and verdict.resources and (plan := verdict.diagnosis.plan) and plan.on_gpus:
        verdict.step_time = step_time(recipe.config, plan, card, verdict.resources.memory, lengths)
    if suggest and recipe and model and recipe.config.cluster.gpus_per_node:
        search = Search(subject, recipe.config, model, card, host, lengths)
        verdict.suggestions, verdict.cost = search.best(), search.current_cost()
    elif suggest:
        verdict.skipped.append("Suggestions, which need the model's sizes and a cluster with GPUs.")

    if as_json:
        report = with_no_secret(verdict.as_json())
        print(json.dumps(report | ({"resolved": sources(recipe)} if resolved and recipe else {}), indent=2))
    else:
        if resolved and recipe:
            print(as_yaml(recipe))
        print(printable("\n\n".join(paragraphs(verdict))), file=sys.stderr if resolved else sys.stdout, flush=True)
    if not verdict.ok:
        raise typer.Exit(2)


def _lengths(config: Config, data: dict[str, int], prompt: int | None, response: int | None) -> SampleLengths:
    """The data's medians stand in for options that are not given, as far as they fit."""
    limit = config.policy.max_total_sequence_length
    if not prompt and (median := data.get("median_prompt_tokens")):
        prompt = max(1, min(median, limit - (response or 1)))
    if not (prompt or response) and (median := data.get("median_row_tokens")):
        prompt = response = max(1, min(median, limit) // 2)
    return SampleLengths.of(config, prompt, response)


@contextmanager
def _without_torch() -> Iterator[None]:
    """transformers would import torch, which takes seconds. A user's reward may need it, outside of this."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules["torch"] is None:
            del sys.modules["torch"]
