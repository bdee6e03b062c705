"""What happens between a refit's transfer and the next step, with stand-ins for the workers."""

import asyncio
from unittest.mock import AsyncMock, call

import pytest

from nemo_rl.planning.memory import Offload
from nemo_rl.runtime.worker_groups import WorkerGroups


@pytest.mark.parametrize("offload", [Offload(engine="cache"), Offload(0.5, engine="nothing"), Offload()])
def test_the_policy_frees_what_a_refit_used_before_the_engines_wake(offload):
    both = AsyncMock()
    asyncio.run(WorkerGroups(both.policy, both.engines, offload).give_to_engines())
    freeing = [call.policy.offload(offload, for_refit=False)] if offload.engine else []
    assert both.mock_calls == [*freeing, call.engines.wake(None)]
