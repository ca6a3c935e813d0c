"""Typed settings, in groups by the part that reads them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from lightning_rl.errors import InputError, suggest
from lightning_rl.records import SHARED_ROLE, Json

_LAUNCHED_ENGINES = ("auto", "embedded", "vllm")


def server_url(given: str) -> str:
    """Without a final /v1. Empty if it is no HTTP address, or holds a password."""
    return given.rstrip("/").removesuffix("/v1") if re.fullmatch(r"https?://[^\s/@]+(/\S*)?", given) else ""


def split_names(value: Any) -> Any:
    """Takes "a,b" and ["a,b", "c"] for a list of names."""
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list) and all(isinstance(item, str) for item in items):
        return [name.strip() for item in items for name in item.split(",") if name.strip()]
    return value


Names = Annotated[list[str], BeforeValidator(split_names)]


class Section(BaseModel):
    """A table of settings. A plugin's `Settings` class derives from it."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)


class _Frozen(Section):
    """Our own settings never change once a command has read them."""

    model_config = ConfigDict(frozen=True)


class EvaluationSettings(_Frozen):
    """The table [evaluation]: held-out tasks."""

    every: int = Field(10, ge=0, description="steps between evaluations; 0 for only the first and last")
    temperature: float = Field(0.0, ge=0, description="decoding of every evaluation; 0 is greedy")
    holdout: float = Field(0.2, gt=0, lt=1, description="share of tasks held out when there is no eval_tasks")
    max_holdout: int = Field(200, ge=1, description="most tasks held out that way")

    def is_due(self, step: int, last_step: int) -> bool:
        return step >= last_step or bool(self.every and step % self.every == 0)


class LearnerSettings(_Frozen):
    """The table [learner]: the weights that are trained."""

    weights: Literal["lora", "full"] = Field("lora", description="what is trained")
    learning_rate: float | None = Field(None, gt=0, description="AdamW's rate; by default it follows the model's width")
    lora_rank: int = Field(16, ge=1, description="rank of the adapter, on every linear layer")
    lora_alpha: float = Field(32, gt=0, description="scale of the adapter")
    adapter_per_agent: bool = Field(False, description="give each of train_agents its own adapter")
    start_from: Path | None = Field(None, description="a PEFT adapter to start from")
    max_grad_norm: float = Field(1.0, gt=0, description="gradient clipping")
    epochs: int | None = Field(None, ge=1, description="passes over each batch; 1 unless the loss has its own")
    minibatches: int | None = Field(None, ge=1, description="updates per pass; 1 unless the loss has its own")
    kl: float = Field(0.0, ge=0, description="weight of a KL term against version 0")
    distill: float = Field(1.0, ge=0, description="weight of a local teacher's opinion of each sampled token")
    mask_outliers: bool = Field(True, description="leave out tokens on which engine and learner differ widely")
    token_budget: int | None = Field(None, ge=1, description="tokens per pass; 1,024 on a CPU and 16,384 on a GPU")
    max_call_tokens: int | None = Field(None, ge=1, description="longer calls are skipped; by default what fits")
    gradient_checkpointing: bool | None = Field(None, description="by default on a GPU, and for rows over the budget")
    device: Literal["auto", "cpu", "cuda", "mps"] = Field("auto", description="also the embedded engine's device")
    timeout: float = Field(3600, gt=0, description="seconds for a step, after which the learner is taken to be hung")
    keep_versions: int = Field(3, ge=1, description="how many of the latest versions stay on disk")
    checkpoint_minutes: float | None = Field(
        None, ge=0, description="between checkpoints of full weights; by default 10, and for a small model 0: each step"
    )
    ranks: int = Field(1, ge=1, description="processes that share each step, one per GPU, here and then on the nodes")
    parallel: Literal["ddp", "fsdp"] = Field("ddp", description="each rank holds the whole model, or a part of it")

    @property
    def sharded(self) -> bool:
        return self.ranks > 1 and self.parallel == "fsdp"

    def budget(self, on_gpu: bool) -> int:
        return self.token_budget or (16384 if on_gpu else 1024)


class RunnerSettings(_Frozen):
    """The table [runner]: where episodes run."""

    backend: Literal["local", "workers", "ray"] = Field("local", description="where the agent runs")
    lease_seconds: float = Field(30, ge=1, description="a worker that is silent for this long loses its episodes")
    address: str | None = Field(
        None, description="of a Ray cluster; by default RAY_ADDRESS, else a local one is started"
    )
    workers: int = Field(2, ge=1, description="workers on Ray, which share `concurrency` equally")
    cpus: float = Field(1, ge=0, description="that Ray reserves for each worker")
    gpus: float = Field(0, ge=0, description="that Ray gives each worker, for its agents and reward functions")
    resources: dict[str, float] = Field({}, description="other Ray resources that each worker needs")

    @property
    def remote(self) -> bool:
        return self.backend != "local"


class IsolationSettings(_Frozen):
    """The table [isolation]: what an episode in a sandbox may see and use."""

    network: bool | None = Field(None, description="whether it has the network; by default only if its task says so")
    memory_mb: int | None = Field(None, ge=16, description="by default the task's own, else 4,096")
    disk_mb: int | None = Field(None, ge=1, description="by default the task's own, else 10,240")
    processes: int = Field(1024, ge=8, description="processes and threads at once")
    show: Annotated[list[Path], BeforeValidator(split_names)] = Field([], description="more paths that it may read")
    image: str | None = Field(None, description="for tasks without their own, under docker or podman")


class LiveSettings(_Frozen):
    """The table [live]: learning from live traffic."""

    batch_episodes: int = Field(64, ge=2, description="rewarded episodes per step")
    explore: float = Field(
        0.25, ge=0, le=1, description="share of episodes sampled even if they ask for greedy replies"
    )
    settle_seconds: float = Field(5, ge=0, description="wait after an episode's reward, in case another follows")


class GateSettings(_Frozen):
    """The table [gate]: which versions go into service."""

    every: int = Field(2, ge=1, description="steps between candidates")
    margin: float = Field(0.05, ge=0, description="how far below the best version's reward a promoted one may be")
    risk: float = Field(0.05, gt=0, lt=0.5, description="chance, per promotion, that it is further below than that")
    share: float = Field(0.2, gt=0, lt=1, description="of live episodes for a candidate, when there is no eval_tasks")
    collapse: float = Field(0.25, gt=0, description="the fall in live reward that rolls a promotion back")


class SftSettings(_Frozen):
    """The table [sft]: imitation."""

    data: Path | None = Field(None, description="a run directory, or a file of chat examples, to imitate")
    min_reward: float | None = Field(None, description="of episodes or rows; by default a task's best, if above 0")
    epochs: float = Field(1, gt=0, description="passes over the examples")
    batch_size: int = Field(4, ge=1, description="examples per step")
    holdout: float = Field(
        0.05, ge=0, le=0.5, description="share kept for a held-out loss, of 100 conversations or more"
    )
    learning_rate: float | None = Field(None, gt=0, description="by default it follows the model's width")


class PromptSettings(_Frozen):
    """The table [prompt]: what is learnt in the prompt, and how much of it a call is given."""

    methods: Names = Field(["examples"], min_length=1, description="plugins: examples, lessons, gepa or FILE.py")
    max_tokens: int = Field(2000, ge=16, description="most that is added to a call, at three bytes a token")
    examples: int = Field(5, ge=1, le=100, description="most solved examples in a call")
    embedding: str | None = Field(None, description="PROVIDER/MODEL that finds the nearest; by default words do")
    live_examples: bool = Field(False, description="let one user's live traffic be shown in the prompts of others")


class VllmSettings(_Frozen):
    """The table [vllm]: the vLLM servers that we start."""

    command: str = Field("vllm", description="the executable, which may be in another environment")
    args: list[str] = Field([], description="more flags for `vllm serve`; they override ours")
    tensor_parallel: int = Field(1, ge=1, description="GPUs per server")
    shared_memory_fraction: float | None = Field(
        None, gt=0, lt=1, description="vLLM's share of a GPU that the learner also uses; by default they take turns"
    )


class PolicySettings(_Frozen):
    """Which model is trained, and for which agents."""

    model: str | None = Field(None, description="a hub name or a folder")
    dtype: Literal["auto", "float32", "bfloat16"] = Field("auto", description="of the learner and the engines we start")
    max_context: int | None = Field(None, ge=16, description="of the engines we start; by default the most that fits")
    chat_template: Path | None = Field(None, description="a Jinja file to use in place of the model's template")
    chat_template_kwargs: dict[str, Any] = Field({}, description="the template's variables, such as enable_thinking")
    image_processor_kwargs: dict[str, Any] = Field({}, description="the image processor's options, such as its size")
    train_agents: Names = Field([], description="which agents of a team learn; all by default")
    ignore_agents: Names = Field([], description="callers that are not the policy, such as a simulated user")
    improve: Literal["weights", "prompt", "both"] = Field(
        "weights", description="what a run changes: weights, prompt or both; prompt works through --route too"
    )
    prompt: PromptSettings = PromptSettings()
    learner: LearnerSettings = LearnerSettings()

    @property
    def improves_weights(self) -> bool:
        return self.improve != "prompt"

    @property
    def improves_prompt(self) -> bool:
        return self.improve != "weights"

    @property
    def roles(self) -> list[str]:
        return self.train_agents if self.learner.adapter_per_agent else [SHARED_ROLE]

    def role(self, agent: str | None) -> str | None:
        """The role whose weights answer this agent, or None if it is frozen."""
        if agent in self.ignore_agents or (self.train_agents and agent not in self.train_agents):
            return None
        return agent if self.learner.adapter_per_agent else SHARED_ROLE


class PluginSettings(_Frozen):
    """What any plugin is built from."""

    methods: dict[str, dict[str, Any]] = Field({}, description="each plugin's own settings, by its name")
    seed: int = Field(0, ge=0, lt=2**63, description="seeds the split, the task order, sampling and the adapter")


class WeightSettings(PolicySettings, PluginSettings):
    """What the learner reads."""

    loss: str = Field("clipped", description="the loss plugin")
    sft: SftSettings = SftSettings()


class PaceSettings(_Frozen):
    """How large a step is, and how far episodes may run ahead of it."""

    steps: int = Field(20, ge=0, description="training steps in all; by default train chooses them from the tasks")
    batch_size: int = Field(8, ge=1, description="tasks per step")
    group_size: int | None = Field(
        None, ge=1, description="episodes per task: 8 for train, or 4 for a prompt; 1 for eval"
    )
    staleness: int = Field(0, ge=0, description="versions by which a trained episode may lag; 0 is synchronous")
    learn: bool = Field(False, description="whether serve learns from the rewards that it is sent")
    live: LiveSettings = LiveSettings()
    gate: GateSettings = GateSettings()


class CallSettings(_Frozen):
    """How an episode's calls are answered, and how far it may go."""

    temperature: float = Field(1.0, ge=0.01, description="sampling temperature of training episodes")
    evaluation: EvaluationSettings = EvaluationSettings()
    max_tokens: int | None = Field(None, ge=1, description="cap per reply: 1,024 for train and eval, none for serve")
    max_calls: int | None = Field(None, ge=1, description="calls per episode: 100 for train and eval, 10,000 for serve")
    timeout: float = Field(600, gt=0, description="seconds per episode, less time waiting for the model")
    concurrency: int = Field(32, ge=1, description="episodes at once")
    route: dict[str, str] = Field(
        {}, description="NAME=PROVIDER/MODEL: send a model name or agent to a hosted provider"
    )
    max_cost: float | None = Field(
        None, ge=0, description="US dollars of hosted calls at which a run, or its teacher, stops"
    )


class RewardSettings(PluginSettings):
    """How an episode is scored, and what of it may be stored."""

    reward: str | list[str] | None = Field(
        None, description="exact, contains, numeric, f1, exit-code, judge, a plugin or FILE.py:FUNCTION; repeatable"
    )
    expected_field: str = Field("answer", description="the task field that built-in rewards compare with")
    success_above: float | None = Field(None, description="the score that a success exceeds; by default half marks")
    reward_weights: dict[str, float] = Field({}, description="weights of named rewards; 1 by default")
    failure_reward: float | None = Field(None, description="by default the lower of 0 and the group's lowest score")
    score_unfinished: bool | None = Field(
        None, description="score an episode that ran out of calls or time as it stands; by default if it has a verifier"
    )
    shaping: Names = Field([], description="plugins that add rewards from an episode's trace")
    redaction: Names = Field([], description="plugins that remove text from what is stored")

    @property
    def rewards(self) -> list[str]:
        return [self.reward] if self.reward and isinstance(self.reward, str) else list(self.reward or [])


class BranchSettings(_Frozen):
    """Where a group's episodes branch."""

    branches: int = Field(0, ge=0, description="more episodes per task, which replay the start of another; tools rerun")
    branch_at: Literal["uniform", "uncertain"] = Field("uniform", description="how branch points are chosen")
    branch_width: int = Field(2, ge=1, description="new replies at each branch point")


class GuidanceSettings(PluginSettings):
    """Where a success comes from when the policy has none."""

    reference: str | None = Field(None, description="the task field that holds a right reply, to guide training")
    teacher: str | None = Field(
        None, description="a model that guides, and writes lessons: a hub name, a folder, a URL or PROVIDER/MODEL"
    )
    guidance: Names | None = Field(None, description="its sources, in order; with a reference or a teacher, all four")

    @property
    def guides(self) -> list[str]:
        usual = ["reference", "earlier", "teacher", "similar"] if self.reference or self.teacher else []
        return usual if self.guidance is None else self.guidance


class AgentSettings(CallSettings, RewardSettings, GuidanceSettings):
    """What an environment reads, to run the agent and score it."""

    command: list[str] = Field([], description="the agent's command, with {field} placeholders")
    agent: str | None = Field(None, description="FILE.py:NAME or package.module:NAME, in place of a command")
    python: str | None = Field(None, description="the interpreter for --agent")
    directory: Path = Field(Path(), description="where the agent runs; by default where it was named")
    workspace: Path | None = Field(None, description="a folder copied afresh as each episode's working directory")
    sandbox: Literal["none", "bubblewrap", "docker", "podman"] | None = Field(
        None, description="none, bubblewrap, docker or podman; by default none, and for a task folder the best there is"
    )
    isolation: IsolationSettings = IsolationSettings()
    environment: Names = Field([], description="more plugins that read tasks or give them environments: FILE.py")
    fork: bool = Field(True, description="start Python agents from a process that has already imported their libraries")
    answer: str = Field("last-line", description="last-line, stdout, last-reply or file:PATH")
    run_dir: Path | None = Field(None, description="holds the run's records and versions; by default a folder in runs/")
    runner: RunnerSettings = RunnerSettings()

    @field_validator("answer")
    @classmethod
    def _check_answer(cls, answer: str) -> str:
        if not re.fullmatch("last-line|stdout|last-reply|file:.+", answer):
            raise ValueError("give last-line, stdout, last-reply or file:PATH")
        return answer


class EpisodeSettings(AgentSettings, BranchSettings):
    """What the runner of groups of episodes reads."""


class TaskSettings(PaceSettings, CallSettings, PluginSettings, BranchSettings):
    """Which tasks run, and in what order."""

    tasks: Path | None = Field(
        None, description="a JSONL, JSON, CSV, TSV or Parquet file, a folder of Harbor tasks, or a Hugging Face dataset"
    )
    eval_tasks: Path | None = Field(None, description="held-out tasks; by default some of the tasks")
    schedule: Names = Field([], description="plugins that choose each group's task and its cap on calls")


class CreditSettings(WeightSettings, PaceSettings, CallSettings, RewardSettings, BranchSettings):
    """How scored episodes become samples."""

    selection: Names = Field([], description="plugins that choose what a step trains on")
    credit: str = Field("grpo", description="a method from `lightning-rl plugins`, or FILE.py")
    average: Literal["episode", "call", "token", "constant"] | None = Field(
        None, description="what weighs equally in the loss; episodes, unless the loss or the credit has its own"
    )


class PatienceSettings(_Frozen):
    """When an engine is taken to hang, by the gateways that call it and by the run that started it."""

    engine_timeout: float = Field(600, gt=0, description="seconds that an engine may stay silent during a call")


class EngineSettings(PolicySettings, PaceSettings, PatienceSettings):
    """Which engines answer, and how those that we start are run."""

    engine: Names = Field(["auto"], description="auto, embedded, vllm, or the URL of a running server; repeatable")
    engine_key: str | None = Field(None, exclude=True, description="the API key of the servers at --engine URL")
    engine_wait: float = Field(30, gt=0, description="seconds that the run waits when every attached server is down")
    gpus: str | None = Field(None, pattern=r"^\d+(,\d+)*,?$", description="how many GPUs to use, or which: 4 or 0,2")
    nodes: Names = Field([], description="URLs of `lightning-rl node` on machines whose GPUs are used too; repeatable")
    cache_gb: float = Field(2.0, gt=0, description="size of the embedded engine's key-value cache")
    adapter_dir: str | None = Field(
        None, pattern="^.+=.+$", description="LOCAL=REMOTE: where the servers see our files"
    )
    preflight: bool = Field(True, description="check the engine against the learner before training")
    vllm: VllmSettings = VllmSettings()

    @field_validator("engine")
    @classmethod
    def _check_engines(cls, engines: list[str]) -> list[str]:
        if len(engines) == 1 and engines[0] in _LAUNCHED_ENGINES:
            return engines
        if not engines or not all(map(server_url, engines)):
            raise ValueError("give auto, embedded or vllm, or URLs such as http://127.0.0.1:8000")
        return list(dict.fromkeys(map(server_url, engines)))

    @field_validator("nodes")
    @classmethod
    def _check_nodes(cls, nodes: list[str]) -> list[str]:
        if not all(map(server_url, nodes)):
            raise ValueError("give URLs such as http://gpu2:8770")
        return list(dict.fromkeys(map(server_url, nodes)))

    @property
    def attached(self) -> bool:
        """Whether the engines are the user's own servers."""
        return self.engine[0] not in _LAUNCHED_ENGINES


class GatewaySettings(PolicySettings, PaceSettings, PatienceSettings, CallSettings, RewardSettings, GuidanceSettings):
    """What a gateway reads."""

    host: str = Field("127.0.0.1", description="the gateway's address")
    port: int | None = Field(None, ge=0, le=65535, description="the gateway's port: 8765 for serve, else a free one")
    gateways: int = Field(1, ge=1, description="gateway processes on this machine, on consecutive ports")
    public_host: str | None = Field(
        None, description="this machine's name for others; by default host, or its own name"
    )
    idle_seconds: float = Field(300, gt=0, description="an episode of serve ends after this long without a call")


class PreflightSettings(EngineSettings, CallSettings):
    """What the check of an engine against the learner reads."""


class LiveLearningSettings(PolicySettings, TaskSettings, RewardSettings):
    """What the source of live episodes and the gate read."""


class Settings(CreditSettings, LiveLearningSettings, EpisodeSettings, PreflightSettings, GatewaySettings):
    """All of them. Only commands see this type: each part is declared with the narrower one that it reads."""

    store: str | None = Field(None, description="a postgresql:// URL; by default SQLite in the run directory")
    version: int | None = Field(
        None, ge=0, description="the policy version for eval and serve; by default the promoted one, else the latest"
    )
    keep_days: float | None = Field(None, gt=0, description="serve deletes episodes older than this; never by default")
    sinks: Names = Field([], description="plugins that are sent each step's figures")

    @field_validator("store")
    @classmethod
    def _check_store(cls, store: str | None) -> str | None:
        if store is not None and not re.match("postgres(ql)?://", store):
            raise ValueError("give a URL such as postgresql://user@host/database, or leave it out for SQLite")
        return store

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        learner = self.learner
        if self.command and self.agent:
            raise ValueError("give the agent either as a command or with --agent, not both")
        if not self.improves_weights and self.branches:
            raise ValueError("--branches give credit to weights, so they do not go with --improve prompt")
        if learner.adapter_per_agent and not self.train_agents:
            raise ValueError("learner.adapter_per_agent needs --train-agents, to name the agents")
        if learner.weights == "full" and (self.train_agents or learner.kl or learner.start_from or self.learn):
            raise ValueError(
                "train_agents, learner.kl, learner.start_from and --learn need a second model beside the policy, "
                'so they need learner.weights = "lora"'
            )
        if both := set(self.train_agents) & set(self.ignore_agents):
            raise ValueError(f"{min(both)!r} is in both --train-agents and --ignore-agents")
        if learner.weights == "full" and (unrouted := set(self.ignore_agents) - self.route.keys()):
            raise ValueError(
                f"with full weights no frozen model is left to answer {min(unrouted)!r}: give it a --route"
            )
        if self.branches and self.staleness and learner.weights == "full":
            raise ValueError("a branch needs its parent's version, so with full weights --branches needs --staleness 0")
        if self.gateways > 1 and self.max_cost is not None:
            raise ValueError("--max-cost is kept by a single gateway, so it needs gateways = 1")
        if self.port and self.port + self.gateways > 2**16:
            raise ValueError(f"{self.gateways} gateways need as many ports, from --port upwards")
        if self.runner.remote and self.redaction:
            raise ValueError('workers send answers through the store, so redaction needs runner.backend = "local"')
        least = 2 if self.branch_at == "uncertain" else 1
        if self.branches and not least <= self.branch_width <= self.branches:
            raise ValueError(f"branch_width must be from {least} to --branches, which is {self.branches}")
        return self

    @property
    def guides(self) -> list[str]:
        """A prompt gains only from guidance that comes from outside. A teacher of instructions alone need not play."""
        if self.improves_weights or self.guidance is not None or not super().guides:
            return super().guides
        return ["reference", "teacher"] if "examples" in self.prompt.methods else ["reference"]

    @property
    def plugins(self) -> list[str]:
        lists = (self.rewards, self.shaping, self.selection, self.schedule, self.redaction, self.sinks, self.guides)
        prompts = self.prompt.methods if self.improves_prompt else []
        return [self.credit, self.loss, *self.environment, *prompts, *(name for names in lists for name in names)]


def validated(section: type[BaseModel], values: Json, prefix: str = "") -> Any:
    """An instance of `section`, or an InputError that lists what is wrong."""
    try:
        return section.model_validate(values, extra=None if "extra" in section.model_config else "forbid")
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name = prefix + ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                problems.append(f"There is no setting {name!r}. {suggest(name, setting_names(section, prefix))}")
            elif not name:
                problems.append(f"The settings conflict: {message}.")
            else:
                problems.append(f"The setting {name} cannot be {problem['input']!r}: {message}.")
        raise InputError("\n".join(problems)) from None


def setting_names(section: type[BaseModel], prefix: str = "") -> list[str]:
    names = []
    for name, spec in section.model_fields.items():
        nested = isinstance(spec.default, Section)
        names += setting_names(type(spec.default), f"{prefix}{name}.") if nested else [prefix + name]
    return names
