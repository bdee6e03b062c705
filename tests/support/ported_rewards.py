"""Rewards of the kinds that TRL's and verl's manuals describe, with those libraries' signatures."""

import asyncio
import re
from functools import partial


def tokens(completion_ids, **kwargs):
    return list(map(len, completion_ids))


def characters(completions, **kwargs):
    return [len(text) * 1.0 for text in completions]


def thinks_first(completions, **kwargs):
    def is_good(text):
        return text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text

    return [float(is_good(chat[0]["content"])) for chat in completions]


def boxed(completions, ground_truth, **kwargs):
    boxes = [re.findall(r"\\boxed\{(.*?)\}", text)[:1] for text in completions]
    return [float(box == [truth]) for box, truth in zip(boxes, ground_truth, strict=True)]


def only_for(prompts, completions, task, wanted, **kwargs):
    return [
        (1.0 if "4" in text else -1.0) if own == wanted else None for text, own in zip(completions, task, strict=True)
    ]


for_math, for_code = partial(only_for, wanted="math"), partial(only_for, wanted="code")


async def says_anything(prompts, completions, **kwargs):
    await asyncio.sleep(0)
    return [float(text != "") for text in completions]


class Repetition:
    def __init__(self, size):
        self.size = size

    async def __call__(self, completion_ids, **kwargs):
        grams = [[tuple(ids[n : n + self.size]) for n in range(len(ids) - self.size + 1)] for ids in completion_ids]
        return [len(set(own)) / len(own) - 1 if own else 0 for own in grams]


repetition = Repetition(2)


def shortest(completions):
    return [float(len(text) == min(map(len, completions))) for text in completions]


def logs(prompts, completions, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("group", len(completions))
    log_extra("seen", [repr((prompt, text)) for prompt, text in zip(prompts, completions, strict=True)])
    log_extra("columns", [" ".join(sorted(kwargs))] * len(completions))
    log_extra("half", [0.5] * len(completions))
    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)


def returns(completions, result, **kwargs):
    return result


def hundredths(data_source, solution_str, ground_truth, extra_info=None):
    return len(solution_str) / 100


def after_hashes(solution_str, ground_truth, format_score=0.0):
    numbers = re.findall(r"#### (-?[\d.,]+)", solution_str)
    if not numbers:
        return 0
    return 1.0 if numbers[-1].replace(",", "") == ground_truth else format_score


async def with_details(data_source, solution_str, ground_truth, extra_info):
    said = solution_str.rpartition("Answer: ")[2]
    given = (data_source, ground_truth, extra_info)
    return {"score": 1.0 if said == ground_truth else -1.0, "acc": said == ground_truth, "given": given, "none": None}


def without_a_score(data_source, solution_str, ground_truth, extra_info):
    return {"acc": 1}


def takes_prompts_as_an_option(given, prompts=()):
    return len(given.response) + len(prompts)
