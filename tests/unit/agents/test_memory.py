"""The driver seldom collects garbage, and a tree may take hundreds of MB. So no cycle may hold an ended episode."""

import gc

import pytest

from nemo_rl.agents.tokens.tree import Node
from tests.unit.agents.test_running import episodes


@pytest.mark.slow
def test_ended_episodes_are_freed_at_once(tmp_path):
    def nodes():
        return sum(type(own) is Node for own in gc.get_objects())

    prompts, limits = ["branch", "raise", "chatter", "wait"], {"max_calls": 3, "timeout_s": 2}
    gc.collect()
    gc.disable()
    try:
        before, left = nodes(), []
        trajectories, _ = episodes(tmp_path, prompts, meanwhile=lambda: left.append(nodes() - before), **limits)
    finally:
        gc.enable()
    assert left == [0] and all(trajectory.counts["calls"] for trajectory in trajectories.values())
