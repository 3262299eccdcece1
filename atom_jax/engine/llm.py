"""`LLM` and `LLMEngine`: vLLM's and ATOM's offline interface."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from atom_jax.checkpoints import open_model
from atom_jax.checks import check_switches
from atom_jax.config import LoadOptions, parse_options
from atom_jax.engine import hosts, setup
from atom_jax.engine.intake import Intake, default_sampling, sampling_for_each
from atom_jax.engine.job import Job
from atom_jax.engine.loop import UPDATED, Engine, reclaim_idle_pools
from atom_jax.engine.offline import run_jobs
from atom_jax.engine.probe_intake import one_call
from atom_jax.models import Params
from atom_jax.models.quantizing import cast
from atom_jax.models.sharded import placed
from atom_jax.models.updating import in_place_of
from atom_jax.outputs import RequestOutput
from atom_jax.requests import GuidedDecodingRequest, SamplingParams
from atom_jax.scheduler import policy_of
from atom_jax.startup import before_using_jax, check_not_forked, is_forked, quick_garbage_collection
from atom_jax.text.chat import render_chat
from atom_jax.text.chat_sampling import stop_in_answer
from atom_jax.text.messages import final_text, names_of, split_conversations

logger = logging.getLogger("atom_jax")

ONLY_THE_FIRST = "Only the first host takes requests. On this one, call LLM(...).follow()."
Sampling = SamplingParams | Sequence[SamplingParams] | None


def start_engine(
    model: str | os.PathLike[str] | Params, options: Mapping[str, Any]
) -> tuple[Engine, Params]:
    before_using_jax()
    loading, parallel, cluster, running = parse_options(options)
    if isinstance(model, Params) and loading != LoadOptions(dtype=loading.dtype):
        raise ValueError(
            "These Params are loaded already, so of the loading options only dtype applies. "
            "Pass the others to atom_jax.load, or use atom_jax.quantize."
        )
    policy_of(running.scheduling_policy)  # a wrong one is refused before the weights are read
    hosts.join(cluster)
    reclaim_idle_pools()  # before the weights need the room
    if isinstance(model, Params):
        params, load_weights = placed(model, parallel), None
        if loading.dtype != "auto":
            params = cast(params, loading.dtype)
    else:
        params, load_weights = open_model(model, loading, parallel, use_tqdm=True)
    assert params.layout is not None
    if len(params.layout.hosts) < (cluster.nnodes or 1):
        raise ValueError(
            f"nnodes={cluster.nnodes}, but the model lies on one host. Set tensor_parallel_size, "
            "pipeline_parallel_size or data_parallel_size to the hosts' devices."
        )
    engine = Engine(setup.runner_spec(params, running), running, params.weights)
    if running.compiles_at_startup:
        engine.warm_up(load_weights)
    elif load_weights is not None:
        engine.weights = load_weights()
    engine.ready()
    return engine, dataclasses.replace(params, weights=engine.weights)


class LLMEngine:
    """A model with a KV pool. `model` is a Hub id, a folder or a `Params`.

    The options are listed in docs/engine.md.
    """

    def __init__(self, model: str | os.PathLike[str] | Params, **options: Any) -> None:
        self._parts: tuple[Engine, Params] | None = start_engine(model, options)
        self._job_numbers = itertools.count()
        self._by_hand: dict[str, Job] = {}
        self._updates: dict[Job, None] = {}
        logger.info(repr(self))  # as text: a kept log record would keep the engine alive

    def _open(self) -> tuple[Engine, Params]:
        if self._parts is None:
            raise RuntimeError("This engine was closed. Create another.")
        return self._parts

    @property
    def _engine(self) -> Engine:
        """The engine, for a call that takes its lock or uses its devices."""
        check_not_forked()
        return self._open()[0]

    @property
    def params(self) -> Params:
        return self._open()[1]

    @property
    def max_model_len(self) -> int:
        engine, _ = self._open()
        return engine.max_model_len

    @property
    def kv_cache_tokens(self) -> int:
        """In each replica's pool."""
        engine, _ = self._open()
        return engine.num_pages * engine.spec.page_size

    @property
    def attention_backend(self) -> str:
        engine, _ = self._open()
        return engine.spec.backends["attention"]

    def __repr__(self) -> str:
        if self._parts is None:
            return f"{type(self).__name__}(closed)"
        engine, _ = self._parts
        spec = engine.spec
        place = spec.device.device_kind + (f" ({spec.layout})" if spec.layout.mesh else "")
        return (
            f"{type(self).__name__}({self.params!r} on {place}, "
            f"{self.attention_backend} attention, max_model_len={self.max_model_len}, "
            f"kv_cache_tokens={self.kv_cache_tokens})"
        )

    def _intake(self) -> Intake:
        engine = self._engine
        engine.ready()  # a rebuilt pool may serve a shorter context
        return Intake.of(engine, self.params, self._job_numbers)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        if self.params.tokenizer is None:
            raise ValueError("This engine has no tokenizer. Load one with tokenizer=.")
        return self.params.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What applies when none are passed: the values in `generation_config.json`."""
        return default_sampling(self.params)

    @quick_garbage_collection()
    def generate(
        self,
        prompts: Any = None,
        sampling_params: Sampling = None,
        use_tqdm: bool = True,
        *,
        prompt_token_ids: Any = None,
        guided_options_request: GuidedDecodingRequest | Mapping[str, Any] | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, as text or token ids. Results are in the same order."""
        if (prompts is None) == (prompt_token_ids is None):
            raise TypeError("Pass either prompts or prompt_token_ids.")
        prompts = prompt_token_ids if prompts is None else prompts

        def work() -> list[RequestOutput]:
            intake = self._intake()
            with one_call():
                jobs = intake.jobs(prompts, sampling_params, guided_options_request, priority)
            return run_jobs(self._engine, jobs, use_tqdm)

        return self._engine.together(work)

    def follow(self) -> None:
        """On any host but the first: run the first one's steps, until it closes its engine."""
        if not self._engine.follows:
            raise RuntimeError("This host takes the requests. Only the others can follow.")
        while not isinstance(shared := self._engine.follow(), hosts.HostLostError):
            if shared == UPDATED:
                assert self._engine.channel is not None
                self._engine.channel.link.fail(
                    "The first host called update_params. Every host must, so none can follow."
                )

    def update_params(self, params: Params, *, copy: bool = False, recompute: bool = True) -> None:
        """Use these weights from the next step on, and forget the cached prefixes.

        They are resharded and cast as the engine's are. The others are shared, unless `copy`.
        Running requests compute their keys and values again. With `recompute=False` they keep
        those of the old weights, so that their later tokens come from neither model alone.
        """
        check_switches(copy=copy, recompute=recompute)
        engine, current = self._engine, self.params
        updated = in_place_of(current, params, copy)
        with engine.lock:
            engine.update_weights(updated.weights, recompute)
            self._parts = engine, updated

    def _check_leads(self) -> None:
        if self._engine.follows:
            raise RuntimeError(ONLY_THE_FIRST)

    def chat(
        self,
        messages: Any,
        sampling_params: Sampling = None,
        use_tqdm: bool = True,
        *,
        tools: Sequence[Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, through the model's chat template."""
        template_options = {
            "tools": tools,
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }
        tokenizer, conversations = self.params.tokenizer, split_conversations(messages)
        prompts = [
            render_chat(tokenizer, turns, f"Conversation {index}", **template_options)
            for index, turns in enumerate(conversations)
        ]
        given = sampling_for_each(self.params, sampling_params, len(prompts))
        each = [
            stop_in_answer(
                options,
                tokenizer,
                prompt,
                chat_template=chat_template,
                tool_names=names_of(tools),
                prefill=final_text(turns) if continue_final_message else "",
            )
            for options, prompt, turns in zip(given, prompts, conversations, strict=True)
        ]
        return self.generate(prompts, each, use_tqdm)

    def add_request(
        self,
        request_id: str,
        prompt: Any,
        params: SamplingParams | None = None,
        *,
        priority: int = 0,
    ) -> None:
        """Queue one prompt for `step`."""
        self._check_leads()
        with self._engine.lock:
            if request_id in self._by_hand:
                raise ValueError(
                    f"Request {request_id!r} is still running. Use another id, or abort it first."
                )
            (options,) = sampling_for_each(self.params, params, 1)
            label = f"Request {request_id!r}"
            job = self._intake().job(prompt, options, label, request_id, priority)
            job.updates = self._updates
            self._engine.add([job])
            self._by_hand[request_id] = job

    def step(self) -> list[RequestOutput]:
        """Run one step. Returns a cumulative result for each added request that changed.

        The host is a step ahead, so a token is returned by the call after the one that starts it.
        """
        self._check_leads()
        with self._engine.lock:
            self._engine.step()
            outputs = [job.output() for job in self._updates]
            ended = [job for job in self._updates if job.finished]
            self._updates.clear()
            for job in ended:
                if self._by_hand.get(job.request_id) is job:
                    del self._by_hand[job.request_id]
            return outputs

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """End added requests; the next `step` reports them. Unknown ids are passed over."""
        several = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        with self._engine.lock:
            for name in list(request_id) if several else [request_id]:
                if name in self._by_hand:
                    self._engine.abort([self._by_hand[name]])
                    del self._by_hand[name]

    def has_unfinished_requests(self) -> bool:
        return bool(self._by_hand or self._updates)  # an aborted one has yet to be reported

    def reset_prefix_cache(self) -> bool:
        """Forget all cached prefixes. While requests are running, it does nothing and says so."""
        return self._engine.reset_prefix_cache()

    def close(self) -> None:
        """Free the pool and let go of the weights."""
        if self._parts is not None:
            if not is_forked():  # the pool and the other hosts are the parent's
                self._engine.close()
            self._parts = None
            self._by_hand.clear()
            self._updates.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LLM(LLMEngine):
    """`LLMEngine`, under the name that vLLM's offline programs use."""


def destroy_model_parallel() -> None:
    """For vLLM's clean-up scripts. An engine holds no process groups, so there is nothing to do."""


def destroy_distributed_environment() -> None:
    """For vLLM's clean-up scripts. An engine holds no process groups, so there is nothing to do."""
