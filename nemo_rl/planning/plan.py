"""The plan: a recipe and its model, as ranks and engines on a cluster."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nemo_rl.config import Config
from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.models.architecture import Architecture, Yarn
from nemo_rl.models.model import Model, read_model
from nemo_rl.planning.critic import CriticPlan, critic_problems, read_critic
from nemo_rl.planning.engines import EngineLayout, engine_layout, engine_problems
from nemo_rl.planning.exact import exact_problems
from nemo_rl.planning.features import feature_problems
from nemo_rl.planning.fp8_training import fp8_training_problems
from nemo_rl.planning.indexer import indexer_loss_problems
from nemo_rl.planning.policy import PolicyLayout, policy_layout, policy_problems
from nemo_rl.planning.quantised_base import base_layout_problems
from nemo_rl.planning.teachers import TeacherModels, TeacherPlan, plan_teachers, teacher_problems, teachers_of

_RESOURCES = "policy.generation.colocated.resources"


@dataclass(frozen=True)
class Plan:
    """Devices are numbered node by node. The policy has the first; the engines the same ones, or the rest."""

    model: Model
    on_gpus: bool
    colocated: bool
    policy: PolicyLayout
    engines: EngineLayout
    teachers: tuple[TeacherPlan, ...] = ()  # on the policy's ranks
    critic: CriticPlan | None = None  # on the policy's ranks

    @property
    def devices(self) -> int:
        ranks = (self.policy.ranks, self.engines.ranks)
        return max(ranks) if self.colocated else sum(ranks)

    def of_critic(self, config: Config) -> tuple[Config, "Plan"]:
        """The config and the plan with the critic in the policy's place."""
        assert self.critic
        plan = replace(self, model=self.critic.model, policy=self.critic.layout, critic=None)
        return config.model_copy(update={"policy": self.critic.config}), plan

    def summary(self) -> str:
        parameters, layout = self.model.parameters, self.policy.summary()
        engines = f", with {self.engines.replicas} engine replica{'s' * (self.engines.replicas > 1)}"
        adapter = f" and an adapter of {self.model.adapter_parameters:,}" if self.model.lora else ""
        teachers = "".join(f" and a teacher of {t.model.parameters:,} ({t.layout.summary()})" for t in self.teachers)
        devices = "GPUs" if self.on_gpus else "the CPU"
        critic = f" and as its critic {self.critic.summary()}" if self.critic else ""
        beside = engines + teachers + critic if self.engines.replicas else ""
        return f"{parameters:,} parameters{adapter} on {devices} ({layout}){beside}"


def policy_ranks_per_node(config: Config, plan: Plan) -> int:
    """The policy's ranks on the fullest node."""
    return config.cluster.ranks_per_node or max(1, plan.policy.ranks // config.cluster.num_nodes)


def make_plan(
    config: Config,
    trains: bool = True,
    model: Model | None = None,
    teachers: TeacherModels | None = None,
    critic: Model | None = None,
) -> Plan:
    """Raises one error with every problem. A command that only generates is not held to the policy's layout."""
    model = model or read_model(config.policy)
    teachers = teachers or {teacher.alias: teacher.read() for teacher in teachers_of(config) if trains}
    critic = (critic or read_critic(config)) if trains else None
    if problems := list(plan_problems(config, model, trains, teachers, critic)):
        raise RecipeError(problems)
    ranks, engine_gpus = devices_of(config)
    megatron, generation = config.policy.megatron_cfg, config.policy.generation
    policy = policy_layout(megatron, model.architecture, ranks) if trains else PolicyLayout(0, 1, 1, 1, 1, ())
    engines = EngineLayout(0) if config.offline else engine_layout(generation, engine_gpus)
    taught_by = plan_teachers(config, teachers, ranks) if trains else ()
    colocated = generation.colocated.enabled and not config.offline
    planned = CriticPlan.of(config, critic, ranks) if critic else None
    return Plan(model, config.cluster.gpus_per_node > 0, colocated, policy, engines, taught_by, planned)


def plan_problems(
    config: Config,
    model: Model | None,
    trains: bool = True,
    teachers: TeacherModels | None = None,
    critic: Model | None = None,
) -> Iterator[Problem]:
    """Without a model, only the problems that do not depend on it."""
    of_cluster, per_node = list(_cluster_problems(config)), config.cluster.ranks_per_node
    ranks, engine_gpus = devices_of(config)
    architecture = model.architecture if model else None
    problems = [
        *(_context_problems(config, architecture) if architecture else ()),
        *(policy_problems(config.policy.megatron_cfg, architecture, ranks, per_node) if trains else ()),
        *(() if config.offline else engine_problems(config.policy.generation, model, engine_gpus, per_node)),
        *(base_layout_problems(config.policy, model, not config.offline) if model and trains else ()),
        *(fp8_training_problems(config.policy, model) if model and trains else ()),
        *feature_problems(config.policy, model, per_node > 0),
        *exact_problems(config, model),
        *(indexer_loss_problems(config.policy.megatron_cfg, model) if trains else ()),
        *(teacher_problems(config, model, teachers or {}, ranks) if trains else ()),
        *(critic_problems(config, model, critic, ranks) if trains else ()),
    ]
    yield from of_cluster
    # While the devices cannot be divided, their numbers mean nothing.
    yield from (problem for problem in problems if not (of_cluster and "cluster.num_nodes" in problem.involves))


def segment_problems(cluster: ClusterConfig) -> Iterator[Problem]:
    """These problems matter only to Slurm, so they stop `submit` and nothing else."""
    if cluster.segment_size and cluster.num_nodes % cluster.segment_size:
        cause = f"It does not divide {cluster.num_nodes} nodes, so Slurm cannot place the job."
        yield Problem("cluster.segment_size", cause, "Use a divisor.")


def devices_of(config: Config) -> tuple[int, int]:
    """The policy's ranks, and the engines' GPUs."""
    cluster, colocated = config.cluster, config.policy.generation.colocated
    gpus, given = cluster.num_nodes * cluster.ranks_per_node, colocated.resources
    apart = (given.gpus_per_node or 0) if cluster.num_nodes == 1 else (given.num_nodes or 0) * cluster.ranks_per_node
    apart = 0 if colocated.enabled or apart >= gpus else apart
    return gpus - apart or cluster.cpu_ranks, apart or gpus


def _cluster_problems(config: Config) -> Iterator[Problem]:
    cluster, generation = config.cluster, config.policy.generation
    resources, enabled = generation.colocated.resources, ("policy.generation.colocated.enabled",)
    if not cluster.gpus_per_node:
        yield from _cpu_problems(config)
        return
    for key in ("cluster.cpu_ranks", "policy.generation.cpu_replicas"):
        if config.at(key) != 1:
            yield Problem(key, "It applies only without GPUs.", "Remove it, or set cluster.gpus_per_node to 0.")
    if generation.colocated.enabled:
        return
    name = "gpus_per_node" if cluster.num_nodes == 1 else "num_nodes"
    total = cluster.ranks_per_node if cluster.num_nodes == 1 else cluster.num_nodes
    if not 0 < (getattr(resources, name) or 0) < total:
        whole = f"cluster.{name}" + " x ranks_per_gpu" * (total != getattr(cluster, name))
        cause = f"Engines that are not colocated need a part of {whole} = {total}, and the policy the rest."
        key = f"{_RESOURCES}.{name}"
        fixes = tuple({key: total // part} for part in (2, 4, 8) if total >= part)
        yield Problem(key, cause, f"Set {key} above 0 and below {total}.", enabled, fixes)
    elif cluster.num_nodes > 1 and resources.gpus_per_node not in (None, cluster.gpus_per_node):
        cause = "On several nodes, the engines take whole nodes."
        yield Problem(f"{_RESOURCES}.gpus_per_node", cause, f"Set it to {cluster.gpus_per_node}.", enabled)
    elif cluster.num_nodes == 1 and resources.num_nodes not in (None, 1):
        yield Problem(f"{_RESOURCES}.num_nodes", "The cluster has one node.", "Remove it.", enabled)


def _cpu_problems(config: Config) -> Iterator[Problem]:
    cluster, colocation = config.cluster, config.policy.generation.colocated
    engine_nodes = colocation.resources.num_nodes or 0
    if cluster.ranks_per_gpu > 1:
        yield Problem("cluster.ranks_per_gpu", "There are no GPUs to share.", "Use cluster.cpu_ranks.")
    if colocation.resources.gpus_per_node:
        yield Problem(_RESOURCES, "There are no GPUs to set aside.", "Use policy.generation.cpu_replicas.")
    elif engine_nodes and (colocation.enabled or engine_nodes >= cluster.num_nodes):
        cause = f"Engines that are not colocated may take a part of cluster.num_nodes = {cluster.num_nodes}."
        yield Problem(f"{_RESOURCES}.num_nodes", cause, "Remove it, or add nodes and turn colocation off.")
    elif cluster.cpu_ranks % (nodes := cluster.num_nodes - engine_nodes):
        cause = f"{cluster.cpu_ranks} ranks do not spread evenly over the policy's {nodes} nodes."
        yield Problem("cluster.cpu_ranks", cause, f"Use a multiple of {nodes}.", ("cluster.num_nodes",))


def _context_problems(config: Config, architecture: Architecture) -> Iterator[Problem]:
    generation = config.policy.generation
    if config.policy.max_total_sequence_length > architecture.context:
        cause = f"The model's context is {architecture.context} tokens."
        limit = "rope_scaling.factor" if isinstance(architecture.rope.scaling, Yarn) else "max_position_embeddings"
        remedy = f"Lower it, or raise policy.hf_config_overrides.{limit}."
        key = "policy.max_total_sequence_length"
        yield Problem(key, cause, remedy, fixes=({key: architecture.context},))
    if any(token >= architecture.vocab_size for token in generation.stop_token_ids or ()):
        cause = f"The model has only {architecture.vocab_size} tokens."
        yield Problem("policy.generation.stop_token_ids", cause, "Take the ids from this model's tokenizer.")
