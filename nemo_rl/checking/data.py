"""A recipe's data, read and tokenised as a run would."""

import random
import textwrap
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.config import Config
from nemo_rl.config.paths import files_at
from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.config.schema.data import GENERATED
from nemo_rl.data.conversations import OfflineRow
from nemo_rl.data.examples import Examples, Splits, load_examples
from nemo_rl.data.offline import OfflineSplits, load_rows
from nemo_rl.data.rows import some
from nemo_rl.data.splits import Examples as Rows
from nemo_rl.errors import UserError
from nemo_rl.models.hub import Unavailable
from nemo_rl.models.model import Model
from nemo_rl.planning.teachers import teachers_of

MAX_TOKENISED = 20_000
_LENGTH = "policy.max_total_sequence_length"


@dataclass
class DataReport:
    figures: dict[str, int] = field(default_factory=dict)
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    sample: str | None = None


def is_local(config: Config) -> bool:
    """Whether the data can be read with no download."""
    sources = [source for _, source in config.data.sources_in_use(trains=True)]
    return all(files_at(s.data_path) if s.data_path else s.dataset_name in GENERATED for s in sources)


def check_data(config: Config, model: Model | None) -> DataReport:
    report = DataReport()
    try:
        splits: Any = load_rows(config) if config.offline else load_examples(config)
        report.figures = {"training_rows": len(splits.train), "validation_rows": len(splits.validation)}
        report.figures |= {name: len(rows) for name, rows in splits.faults.items()}
        report.warnings += splits.warnings()
        if config.offline:
            _tokenise_rows(config, model, splits, report)
        else:
            _tokenise(config, model.architecture.vocab_size if model else None, splits, report)
    except Unavailable as error:
        if report.figures:
            what = "The teachers' tokenizers" if "prompts_tokenised" in report.figures else "Prompt lengths"
            report.skipped.append(f"{what}. {error.problems[0].cause}")
        else:  # no row was read, and reading them is what was asked for
            report.errors += error.problems
    except RecipeError as error:
        report.errors += error.problems
    except UserError as error:
        cause, _, remedy = str(error).partition("\n")
        report.errors.append(Problem("data", cause, remedy.strip()))
    return report


def _tokenise_rows(config: Config, model: Model | None, splits: OfflineSplits, report: DataReport) -> None:
    from nemo_rl.data.offline_inputs import encoder_for, longest_row
    from nemo_rl.data.offline_stream import measure

    encoder, limit = encoder_for(config, model, splits).encoder, longest_row(config)
    rows = Rows[OfflineRow](splits.train.parts + splits.validation.parts)
    found = measure(rows, encoder.encode, limit, MAX_TOKENISED)
    lengths, outcome = found.lengths or [0], "They are dropped and counted, and never cut."
    report.figures |= {"rows_tokenised": len(found.lengths), "median_row_tokens": lengths[len(lengths) // 2]}
    report.figures |= {
        "longest_row_tokens": lengths[-1],
        "row_token_limit": limit,
        "rows_too_long": len(found.too_long),
    }
    problems = report.warnings if found.first else report.errors
    if found.too_long:
        key = _LENGTH if limit == config.policy.max_total_sequence_length else "data.max_input_seq_length"
        cause = f"{len(found.too_long)} of {len(lengths)} rows have over {limit} tokens: {some(found.too_long)}."
        problems.append(Problem(key, cause, f"{outcome} The longest has {lengths[-1]} tokens or more."))
    if found.failed:
        problems.append(Problem("data", f"{len(found.failed)} rows cannot be rendered. {found.failed[0]}", outcome))
    if found.first:
        what = "The last token is scored" if config.rm else "The tokens between ⟦ and ⟧ are trained"
        texts = [textwrap.indent(encoder.marked(sample), "  ") for sample in found.first.samples]
        report.sample = "\n\n".join([f"{found.first.row.place}, as the model sees it. {what}.", *texts])


def _tokenise(config: Config, vocab_size: int | None, splits: Splits, report: DataReport) -> None:
    """Measures the prompts, then compares the teachers' tokenizers. The imports are too slow for every `check`."""
    from nemo_rl.data.tokenizer import Tokenizer
    from nemo_rl.environments.tool_calls import reader_for
    from nemo_rl.environments.tools import Toolbox

    toolboxes = {name: Toolbox(name, config.env[name]) for name in config.data.environments}
    tools = {name: toolbox.schemas for name, toolbox in toolboxes.items()}
    limit = config.longest_prompt
    tokenizer = Tokenizer(config.policy.tokenizer, vocab_size, tools, limit)
    for toolbox in toolboxes.values():
        reader_for(tokenizer, toolbox)  # it refuses a template that writes no tool calls
    tokenizer.require_shown(splits.one_of_each_form())
    examples = Examples(splits.train.parts + splits.validation.parts)
    chosen = sorted(random.Random(0).sample(range(len(examples)), min(len(examples), MAX_TOKENISED)))
    lengths = [len(tokenizer.encode(examples[index])) for index in chosen]
    ordered, too_long = sorted(lengths), [index for index, n in zip(chosen, lengths, strict=True) if n > limit]
    report.figures |= {
        "prompts_tokenised": len(chosen),
        "median_prompt_tokens": ordered[len(ordered) // 2],
        "longest_prompt_tokens": ordered[-1],
        "prompt_token_limit": limit,
        "prompts_too_long": len(too_long),
    }
    if too_long:
        key = "data.max_input_seq_length" if limit == config.data.max_input_seq_length else _LENGTH
        example = examples[too_long[0]].place
        cause = f"{len(too_long)} of {len(chosen)} prompts have over {limit} tokens, such as {example}."
        outcome = "Training drops them, and validation counts them as unsolved."
        problem = Problem(key, cause, f"{outcome} The longest has {ordered[-1]} tokens or more.")
        (report.errors if len(too_long) == len(chosen) else report.warnings).append(problem)
    for teacher in teachers_of(config):
        Tokenizer(config.policy.tokenizer, vocab_size).require_same_as(teacher, vocab_size)
