"""An engine as a stage of a Ray Data pipeline. On GPUs, add num_gpus=1."""

import sys

import ray.data

import atom_jax
from atom_jax.entrypoints.batch import ray_cluster

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with ray_cluster():  # unlike Ray's own default, a new cluster stays on loopback
    rows = ray.data.from_items([{"country": name} for name in ("France", "Japan", "Peru")])
    answered = rows.map_batches(
        atom_jax.BatchActor,
        fn_constructor_args=[model],
        fn_constructor_kwargs={"template": "The capital of {country} is", "max_tokens": 4},
        batch_size=64,
        # With several batches in an actor, its engine does not drain between them.
        compute=ray.data.ActorPoolStrategy(size=1, max_concurrent_calls_per_actor=8),
    )
    for row in answered.take_all():
        print(row)
