"""One rank of the critic: a second trainer in the policy's process, which is called only while it is `active`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

from nemo_rl.distributed.offloading import Offloader
from nemo_rl.models.table import SCORE_HEAD
from nemo_rl.policy.compat.parallel_state import current_groups, using_groups
from nemo_rl.policy.critic.spec import ActorCriticSpec
from nemo_rl.policy.layers.linear import Linear, LoraFactors
from nemo_rl.policy.lora.adapters import Adapters
from nemo_rl.policy.lora.optimizer import AdapterOptimizer
from nemo_rl.policy.pipeline import start_megatron
from nemo_rl.policy.shards import bind
from nemo_rl.policy.trainer import Trainer


class CriticTrainer(Trainer, ABC):
    @abstractmethod
    def active(self) -> AbstractContextManager[None]: ...

    def _zero_new_head(self) -> None:
        """Every value then starts at 0. A random head would add noise to the first steps' advantages."""
        head = [shard for shard in self.shards if shard.weight.name == SCORE_HEAD and self._spec.model.has_new_head]
        for shard in self.optimizer.loading(head):
            shard.data.zero_()
        with self.optimizer.state_on_device():
            self.optimizer.restart(0)  # the master weights follow


class SeparateCritic(CriticTrainer):
    """A model of its own, in process groups of its own unless it has the policy's axes."""

    def __init__(self, spec: ActorCriticSpec, policy: Trainer, timeout: timedelta) -> None:
        self._groups = current_groups()
        if spec.critic.layout.axes != spec.layout.axes:
            with using_groups(None):
                start_megatron(spec.critic, policy.device, timeout)
                self._groups = current_groups()
        with self.active():
            self._build(spec.critic, policy.device)
            self._zero_new_head()

    def active(self) -> AbstractContextManager[None]:
        return using_groups(self._groups)


class SharedBaseCritic(CriticTrainer):
    """An adapter and a value head. For its passes, they take the place of the policy's adapter in the model."""

    def __init__(self, spec: ActorCriticSpec, policy: Trainer) -> None:
        critic, model = spec.critic, policy.model
        assert critic.model.lora
        self.device, self._spec = policy.device, critic
        self.model, self.base = model, policy.base
        self._idle: dict[Any, LoraFactors | None] = {
            module: None for module in model.modules() if hasattr(module, "adapter")
        }
        with self.active():
            self.adapters = Adapters(model, self.base, critic.model.lora)
        self.shards = list(self.adapters.shards)
        if model.post_process:
            model.score_head = model.builder.build(Linear, critic.model.architecture.hidden_size, 1).float()
            self.shards += bind(
                model, [critic.model.as_held(w) for w in critic.model.outline[None] if w.name == SCORE_HEAD]
            )
        for shard in self.shards:
            shard.data.copy_(critic.initial_value(shard.weight, self.device, shard.region))
        self.optimizer = AdapterOptimizer(model, self.shards, critic.config.megatron_cfg)
        self._weights = [Offloader(shard.parameter for shard in self.shards)]
        self._zero_new_head()

    @contextmanager
    def active(self) -> Iterator[None]:
        self._swap_adapters()
        try:
            yield
        finally:
            self._swap_adapters()

    def _swap_adapters(self) -> None:
        for module, idle in self._idle.items():
            self._idle[module], module.adapter = module.adapter, idle


def build_critic(spec: ActorCriticSpec, policy: Trainer, timeout: timedelta) -> CriticTrainer:
    return SharedBaseCritic(spec, policy) if spec.shares_base else SeparateCritic(spec, policy, timeout)
