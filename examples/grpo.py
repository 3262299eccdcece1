"""GRPO with LoRA: one copy of the weights samples and trains. It is an example to edit.

    python examples/grpo.py --steps 6 --checkpoints /tmp/sums

The model learns to answer a sum, and then stop. Run it again with more steps, and it goes on
from its last checkpoint to the same bits as a run that never stopped.
"""

import argparse
import functools
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import atom_jax
from atom_jax.training import Packed

TEMPERATURE = 1.0
CLIP = 0.2
UPDATES = 2  # from each batch of rollouts


def questions(params: atom_jax.Params, step: int, count: int) -> tuple[list[list[int]], list[int]]:
    """A step's prompts and their answers. They depend on the step alone, so a run can resume."""
    pairs = np.random.default_rng(step).integers(1, 10, (count, 2))
    chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
    prompts = params.tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False
    )
    return prompts, pairs.sum(1).tolist()


def reward(sample: atom_jax.CompletionOutput, answer: int) -> float:
    """1 for a reply whose last number is the answer, and half of that if it was cut short."""
    is_right = re.findall(r"\d+", sample.text)[-1:] == [str(answer)]
    return is_right * (1.0 if sample.finish_reason == "stop" else 0.5)


def loss(
    adapter: atom_jax.Adapter,
    params: atom_jax.Params,
    packed: Packed,
    old_logprobs: jax.Array,
    advantages: jax.Array,
) -> jax.Array:
    """PPO's clipped objective, averaged over all tokens."""
    logprobs, mask = atom_jax.score_packed(
        params, packed, adapter=adapter, temperature=TEMPERATURE, remat=True
    )
    ratios, advantages = jnp.exp(logprobs - old_logprobs), advantages[:, None]
    objective = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
    return -(objective * mask).sum() / mask.sum()


@functools.partial(jax.jit, static_argnames="optimiser", compiler_options=atom_jax.COMPILER_OPTIONS)
def update(
    optimiser: optax.GradientTransformation, state: dict, params: atom_jax.Params, *batch: object
) -> dict:
    """Only the adapter is differentiated, so the base model has no gradient and no moments."""
    gradient = jax.grad(loss)(state["adapter"], params, *batch)
    changes, moments = optimiser.update(gradient, state["moments"], state["adapter"])
    return {"adapter": optax.apply_updates(state["adapter"], changes), "moments": moments}


def train_step(
    llm: atom_jax.LLM,
    optimiser: optax.GradientTransformation,
    state: dict,
    step: int,
    options: argparse.Namespace,
) -> tuple[dict, float]:
    """Sample a group for each prompt, and train towards the samples that beat their group."""
    prompts, answers = questions(llm.params, step, options.prompts)
    sampling = [
        atom_jax.SamplingParams(
            n=options.samples,
            max_tokens=options.max_tokens,
            temperature=TEMPERATURE,
            logprobs=0,
            seed=step * len(prompts) + index,
        )
        for index in range(len(prompts))
    ]
    outputs = llm.generate(prompts, sampling, use_tqdm=False, lora_request=state["adapter"])
    groups = zip(outputs, answers, strict=True)
    rewards = np.float32([[reward(each, answer) for each in out.outputs] for out, answer in groups])
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)

    # A fixed width keeps the compiled shapes few. A group's prompt is computed once.
    packed, logprobs, _ = atom_jax.pack_rollouts(llm.params, outputs, width=options.max_tokens)
    llm.sleep()  # the gradient gets the KV pool's memory
    for _ in range(UPDATES):
        state = update(optimiser, state, llm.params, packed, logprobs, advantages.ravel())
    jax.block_until_ready(state)
    llm.wake_up()
    return state, float(rewards.mean())


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--checkpoints", type=Path, required=True, help="a folder")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--prompts", type=int, default=4, help="in a step")
    parser.add_argument("--samples", type=int, default=8, help="of each prompt")
    parser.add_argument("--max-tokens", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> atom_jax.Adapter:
    options = parse_arguments(arguments)
    llm = atom_jax.LLM(
        options.model, enable_lora=True, logprobs_mode="processed_logprobs", max_model_len=256
    )
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(options.learning_rate))
    adapter = atom_jax.init_lora(llm.params, rank=16)
    state = {"adapter": adapter, "moments": optimiser.init(adapter)}

    folder = options.checkpoints.absolute()
    keep_two = ocp.CheckpointManagerOptions(max_to_keep=2)
    with llm, ocp.CheckpointManager(folder, options=keep_two) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            state = checkpoints.restore(done, args=ocp.args.StandardRestore(state))
        for step in range(done + 1, options.steps + 1):
            started = time.perf_counter()
            state, mean_reward = train_step(llm, optimiser, state, step, options)
            checkpoints.save(step, args=ocp.args.StandardSave(state))
            print(f"step {step}: reward {mean_reward:.3f}, {time.perf_counter() - started:.0f} s")

    atom_jax.save_lora(state["adapter"], folder / "adapter", base_model=options.model)
    return state["adapter"]


if __name__ == "__main__":
    main()
