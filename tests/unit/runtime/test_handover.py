"""What happens between a refit's transfer and the next step, with stand-ins for the workers."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, call

import pytest

from nemo_rl.errors import RunError, WorkerLost
from nemo_rl.planning.memory import Offload
from nemo_rl.refit.verification import refit_error
from nemo_rl.runtime.proof import Proof
from nemo_rl.runtime.recovery import Recovery, Restarts
from nemo_rl.runtime.worker_groups import WorkerGroups


@pytest.mark.parametrize("offload", [Offload(engine="cache"), Offload(0.5, engine="nothing"), Offload()])
def test_the_policy_frees_what_a_refit_used_before_the_engines_wake(offload):
    both = AsyncMock()
    asyncio.run(WorkerGroups(both.policy, both.engines, offload).give_to_engines())
    freeing = [call.policy.offload(offload, for_refit=False)] if offload.engine else []
    assert both.mock_calls == [*freeing, call.engines.wake(None)]


def test_a_lost_engine_excuses_a_failed_call_and_never_a_failed_check():
    async def prove_after(error):
        proof, replica = Proof(1, None, None), SimpleNamespace(notice_seconds=1)
        proof.answered = asyncio.Future()
        proof.answered.set_exception(error)
        refit = AsyncMock(is_transferring=False, **{"start.return_value": proof})
        refit.workers.engines.replicas, refit.workers.policy.spec.model.lora = [replica], None
        recovery = Recovery(refit, AsyncMock(), Restarts(), limit=1)
        await recovery.start(0)
        await recovery.refit(1)
        replica.on_failure(WorkerLost("engine 1 died"))
        await recovery.prove()

    asyncio.run(prove_after(RunError("its peer is gone")))
    with pytest.raises(RunError, match="hold different values"):
        asyncio.run(prove_after(refit_error(1, "policy ranks 0 and 1 hold different values of a tensor.")))
