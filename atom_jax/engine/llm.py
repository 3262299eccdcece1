"""`LLM` and `LLMEngine`: vLLM's and ATOM's offline interface."""

import itertools
import logging
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax

from atom_jax.checks import check_choice, check_counts, check_switches
from atom_jax.config.compat.names import EngineArgs
from atom_jax.distributed import HostLostError, MultiHostExecutor
from atom_jax.engine import metrics, profiling, recovery, setup
from atom_jax.engine.added_requests import AddedRequests
from atom_jax.engine.beam_search import Search, run_searches
from atom_jax.engine.chat_inputs import chat_prompts
from atom_jax.engine.core import WEIGHTS_UPDATED, Engine
from atom_jax.engine.input_processor import (
    InputProcessor,
    Sampling,
    default_sampling,
    request_ids_of,
    sampling_for_each,
    tokens_to_keep,
)
from atom_jax.engine.offline import run_to_completion
from atom_jax.engine.pooling import PoolingCalls
from atom_jax.engine.request_state import RequestState
from atom_jax.models import Params
from atom_jax.models.updating import in_place_of
from atom_jax.outputs import BeamSearchOutput, RequestOutput
from atom_jax.requests import BeamSearchParams, GuidedDecodingRequest, SamplingParams
from atom_jax.startup import check_not_forked, is_forked, quick_garbage_collection
from atom_jax.text.prompts import split_prompts

logger = logging.getLogger("atom_jax")

ONLY_THE_FIRST = "Only the first host takes requests. On this one, call LLM(...).follow()."


class LLMEngine(PoolingCalls):
    """A model with a KV pool, for offline generation. `LLM` and `LLMEngine` are the same.

    Args:
        model: A Hub id, a folder, or the `Params` from `atom_jax.load`.
        **options: Those of vLLM, such as `dtype`, `max_model_len`, `gpu_memory_utilization`,
            `tensor_parallel_size` and `enforce_eager`. docs/engine.md lists them all.

    Example:
        llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
        (out,) = llm.generate("The capital of France is", SamplingParams(max_tokens=20))
    """

    def __init__(self, model: setup.Model, **options: Any) -> None:
        self._parts: tuple[Engine, Params] | None = setup.start_engine(model, options)
        self._name = setup.name_of(model, self._engine.options)
        self._request_numbers = itertools.count()
        self._added = AddedRequests()
        logger.info(repr(self))  # as text: a kept log record would keep the engine alive

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """An engine with the model and the options in `engine_args`."""
        return cls(**vars(engine_args))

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
        """The weights that the engine now runs."""
        return self._open()[1]

    @property
    def max_model_len(self) -> int:
        """The most tokens that a request may have, its prompt's included."""
        engine, _ = self._open()
        return engine.executor.max_model_len

    @property
    def kv_cache_tokens(self) -> int:
        """The tokens that each replica's pool holds, before any leave a sliding window."""
        engine, _ = self._open()
        return engine.executor.num_pages * engine.executor.spec.page_size

    @property
    def attention_backend(self) -> str:
        """The name of the attention backend that the engine chose or was given."""
        engine, _ = self._open()
        return engine.executor.spec.backends["attention"]

    @property
    def llm_engine(self) -> Self:
        """This engine. vLLM's `LLM` holds an `LLMEngine`, and here they are one."""
        return self

    @property
    def model_config(self) -> types.SimpleNamespace:
        """The fields of vLLM's that programs read. `params.config` describes the model."""
        return types.SimpleNamespace(max_model_len=self.max_model_len, served_model_name=self._name)

    def __repr__(self) -> str:
        if self._parts is None:
            return f"{type(self).__name__}(closed)"
        engine, _ = self._parts
        spec = engine.executor.spec
        place = spec.device.device_kind + (f" ({spec.layout})" if spec.layout.mesh else "")
        return (
            f"{type(self).__name__}({self.params!r} on {place}, "
            f"{self.attention_backend} attention, max_model_len={self.max_model_len}, "
            f"kv_cache_tokens={self.kv_cache_tokens})"
        )

    def _inputs(self) -> InputProcessor:
        engine = self._engine
        recovery.refresh(engine)  # a rebuilt pool may serve a shorter context
        return InputProcessor(
            params=self.params,
            spec=engine.executor.spec,
            options=engine.options,
            max_model_len=engine.executor.max_model_len,
            adapters=engine.adapters,
            request_numbers=self._request_numbers,
        )

    def _advance(self, call: Callable[[], list[RequestState]]) -> list[RequestState]:
        """Make a call of the engine, and keep for `step` the added requests that it changed."""
        with self._engine.lock:
            try:
                changed = call()
                self._added.note_changed(changed)
            except BaseException:  # which of them changed is lost
                self._added.note_changed(self._added.by_id.values())
                raise
            return changed

    def _step(self) -> list[RequestState]:
        return self._advance(self._engine.step)

    def _run(self, requests: list[RequestState], use_tqdm: bool = False) -> list[RequestOutput]:
        return run_to_completion(self._engine, requests, self._step, use_tqdm)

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
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or many. The results are in the same order.

        Args:
            prompts: A string, a list of token ids, or a sequence of either.
            sampling_params: One for all prompts, or one for each. By default, the checkpoint's.
            use_tqdm: Whether to show a progress bar.
            priority: One for all, or one for each, if the engine's scheduling policy reads it.
            lora_request: A `LoRARequest` or an `Adapter` for all prompts, or one for each.
            tokenization_kwargs: May hold a `truncate_prompt_tokens` for all prompts.

        Example:
            outs = llm.generate(["Rivers flow", "Once"], SamplingParams(temperature=0))
        """
        if (prompts is None) == (prompt_token_ids is None):
            raise TypeError("Pass either prompts or prompt_token_ids.")
        prompts = prompt_token_ids if prompts is None else prompts
        keep = tokens_to_keep(tokenization_kwargs)

        def work() -> list[RequestOutput]:
            requests = self._inputs().process_batch(
                prompts, sampling_params, guided_options_request, priority, lora_request, keep
            )
            return self._run(requests, use_tqdm)

        return self._engine.executor.together(work)

    @quick_garbage_collection()
    def beam_search(
        self,
        prompts: Any,
        params: BeamSearchParams,
        lora_request: Any = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """Each prompt's likeliest completions, as far as a beam search finds them.

        Args:
            prompts, lora_request: As for `generate`.
            concurrency_limit: The prompts searched at once. By default their beams fill a step.

        Example:
            (out,) = llm.beam_search(["Rivers flow"], BeamSearchParams(beam_width=4, max_tokens=20))
            print(out.sequences[0].text)
        """
        if not isinstance(params, BeamSearchParams):
            raise TypeError(f"params must be a BeamSearchParams; got {params!r:.60}")
        check_counts(concurrency_limit=concurrency_limit)

        def work() -> list[BeamSearchOutput]:
            inputs, each = self._inputs(), split_prompts(prompts)
            adapters = inputs.adapters_for(lora_request, len(each))
            searches = [
                Search(inputs, params, prompt, f"Prompt {index}", adapters[index])
                for index, prompt in enumerate(each)
            ]
            at_once = concurrency_limit or max(inputs.spec.max_num_seqs // params.beam_width, 1)
            return run_searches(searches, self._run, at_once, use_tqdm)

        return self._engine.executor.together(work)

    def follow(self) -> None:
        """On any host but the first: run the first one's steps, until it closes its engine."""
        executor = self._engine.executor
        if not (isinstance(executor, MultiHostExecutor) and executor.follows):
            raise RuntimeError("This host takes the requests. Only the others can follow.")
        while not isinstance(shared := executor.follow(), HostLostError):
            if shared == WEIGHTS_UPDATED:
                executor.fail(
                    "The first host called update_params. Every host must, so none can follow."
                )

    def update_params(self, params: Params, *, copy: bool = False, recompute: bool = True) -> None:
        """Use these weights from the next step on, and forget the cached prefixes.

        Args:
            params: The same model with other values. Its arrays are moved to the engine's
                devices and cast to its dtype, if need be.
            copy: Copy the arrays that the engine would otherwise share with you, so that you
                may donate yours.
            recompute: Running requests compute their keys and values again. With `False` they
                keep those of the old weights, so their later tokens come from neither model alone.

        Example:
            llm.update_params(optax.apply_updates(llm.params, updates))
        """
        check_switches(copy=copy, recompute=recompute)
        engine, current = self._engine, self.params
        updated = in_place_of(current, params, copy)
        with engine.lock:
            self._advance(lambda: engine.update_weights(updated.weights, recompute))
            self._parts = engine, updated

    def sleep(self, level: int = 1) -> None:
        """Lend the KV pool's memory to a trainer. The weights stay, and cached prefixes are lost.

        Example:
            llm.sleep()
            adapter, state = train_step(adapter, state, rollouts)
            llm.wake_up()
        """
        self._engine.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Build the pool again, as the next request would. `tags=["weights"]` leaves it be."""
        if recovery.wakes_the_pool(tags):
            recovery.make_ready(self._engine)

    def is_sleeping(self) -> bool:
        """Whether the engine has no KV pool now."""
        return not self._engine.executor.runners

    def _check_leads(self) -> None:
        if self._engine.executor.follows:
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
        chat_template_content_format: str = "auto",
        **options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, through the model's chat template.

        Args:
            messages: A list of OpenAI-style messages, or a sequence of such lists.
            sampling_params: As for `generate`.
            tools: Function descriptions, which the template shows to the model.
            chat_template_kwargs: Variables of the template, such as `enable_thinking`.
            chat_template_content_format: A message's parts are always joined into a string.
            **options: `lora_request`, `priority` and `tokenization_kwargs`, as for `generate`.

        Example:
            (out,) = llm.chat([{"role": "user", "content": "Name a river."}])
        """
        content_format = chat_template_content_format
        check_choice("chat_template_content_format", content_format, ("auto", "string"))
        template_options = {
            "tools": tools,
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }
        prompts, each = chat_prompts(self.params, messages, sampling_params, template_options)
        return self.generate(prompts, each, use_tqdm, **options)

    def add_request(
        self,
        request_id: str,
        prompt: Any,
        params: SamplingParams | None = None,
        *,
        priority: int = 0,
        lora_request: Any = None,
    ) -> None:
        """Queue one prompt for `step`.

        Args:
            request_id: A name that no unfinished request has.
            prompt: A text, token ids or a dict, as for `generate`.
            params: Its `SamplingParams`.
            priority: Under `scheduling_policy="priority"`, lower is sooner.
            lora_request: A `LoRARequest` or an `Adapter`.

        Example:
            llm.add_request("first", "Rivers flow", SamplingParams(max_tokens=8))
            while llm.has_unfinished_requests():
                for output in llm.step():
                    print(output.request_id, output.text)
        """
        self._check_leads()
        with self._engine.lock:
            if request_id in self._added.by_id:
                raise ValueError(
                    f"Request {request_id!r} is still running. Use another id, or abort it first."
                )
            (options,) = sampling_for_each(self.params, params, 1)
            inputs = self._inputs()
            request = inputs.process_named(request_id, prompt, options, priority, lora_request)
            self._engine.add([request])
            self._added.add(request)

    def step(self) -> list[RequestOutput]:
        """Run one step. Returns a result for each added request that changed; see `output_kind`.

        The host is a step ahead, so a token is returned by the call after the one that starts it.
        """
        self._check_leads()
        with self._engine.lock:
            self._step()
            return self._added.take_outputs()

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """End added requests; the next `step` reports them. Unknown ids are passed over."""
        with self._engine.lock:
            added, names = self._added.by_id, request_ids_of(request_id)
            requests = [added[name] for name in names if name in added]
            self._advance(lambda: self._engine.abort(requests))
            for name in names:
                added.pop(name, None)

    def has_unfinished_requests(self) -> bool:
        """Whether an added request has yet to end and be reported by `step`."""
        return len(self._added) > 0

    def get_num_unfinished_requests(self) -> int:
        """How many added requests have yet to end and be reported by `step`."""
        return len(self._added)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forget all cached prefixes, and return whether it did.

        Args:
            reset_running_requests: Compute any running requests again. Without this, the call
                does nothing while requests are running.
        """
        engine = self._engine
        with engine.lock:
            if reset_running_requests and engine.busy and not engine.executor.spans_hosts:
                self._advance(engine.recompute_running)
                return True
            return engine.reset_prefix_cache()

    def get_metrics(self) -> list[metrics.Metric]:
        """The engine's counters, gauges and histograms, under vLLM's names.

        Example:
            (tokens,) = (m.value for m in llm.get_metrics() if m.name == "vllm:generation_tokens")
        """
        engine = self._engine
        if engine.options.disable_log_stats:
            raise RuntimeError("This engine reports no metrics. Leave out disable_log_stats.")
        with engine.lock:
            return metrics.snapshot(engine, self._name)

    def start_profile(self, profile_prefix: str | None = None) -> None:
        """Start JAX's profiler, which writes to `profiler_config`'s folder or this subfolder."""
        profiling.start(self._engine.options, profile_prefix)

    def stop_profile(self) -> None:
        """Stop the profiler, and write its trace."""
        jax.profiler.stop_trace()

    def close(self) -> None:
        """Free the pool and let go of the weights."""
        if self._parts is not None:
            if not is_forked():  # the pool and the other hosts are the parent's
                self._engine.close()
            self._parts = None
            self._added = AddedRequests()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LLM(LLMEngine):
    __doc__ = LLMEngine.__doc__
