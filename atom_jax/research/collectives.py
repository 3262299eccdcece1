"""The collectives of the engine's step, read from what XLA compiles for virtual CPU devices.

That happens in a process of its own, because a running JAX cannot be given more devices.
"""

import dataclasses
import functools
import math
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from atom_jax.config import EngineOptions
from atom_jax.kernels import Backend
from atom_jax.models import LayerConfig, ModelConfig, Params, placing
from atom_jax.runner import runner_spec, warmup
from atom_jax.runner.buckets import Bucket
from atom_jax.sharding import Layout
from atom_jax.sharding.rules import Table

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_INSTRUCTION = re.compile(rf" = (?P<result>.+?) (?P<kind>{_KINDS})(?:-start)?\((?P<rest>.*)")
_ARRAY = re.compile(r"([a-z]+)\d*\[([\d,]*)\]")
# An op's name has its scopes, or the path of the weight that it moves.
_SCOPES = re.compile(r"\b(embed|attention|delta_net|mlp|experts|head|logits)[/\\']")
IN_EVERY_LAYER = "attention", "delta_net", "mlp", "experts"


class Collective(NamedTuple):
    kind: str
    part: str  # embed, one of IN_EVERY_LAYER, head, logits, or hidden for its output
    shape: tuple[int, ...]  # on one device: before or after, whichever is larger
    dtype: str
    devices: int
    times: int = 1  # in a batch's pass

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


def kind_of(layer: LayerConfig) -> LayerConfig:
    """A layer, less what its collectives do not depend on."""
    return layer._replace(scale=1.0, window=None)


class Step(NamedTuple):
    """A step of one stage of one replica, reduced to what its collectives depend on."""

    config: ModelConfig  # with one layer
    dtype: str
    mesh: tuple[tuple[str, int], ...]
    rules: Table
    bucket: Bucket

    @classmethod
    def of(
        cls, config: ModelConfig, dtype: str, layout: Layout, bucket: Bucket, layer: LayerConfig
    ) -> "Step":
        rules = tuple(rule for rule in layout.rules if rule[0] not in ("replicas", "layers"))
        used = {name for _, names in rules for name in names}
        mesh = tuple(axis for axis in layout.mesh.shape.items() if axis[0] in used)
        one_layer = dataclasses.replace(config, layers=(layer,), kv_scales=())
        return cls(one_layer, dtype, mesh, rules, bucket)

    @property
    def devices(self) -> int:
        return math.prod(size for _, size in self.mesh)


def _group_size(attributes: str, devices: int) -> int:
    """XLA lists the groups, or gives their count and size, or names axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(iota[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\][^{]*\{(.*?)\}", attributes):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return devices


def parse(hlo: str, dtype: str, devices: int, vocab: int) -> Iterator[Collective]:
    """The CPU compiler widens 16-bit floats, so all but the logits are given `dtype`."""
    for found in filter(None, map(_INSTRUCTION.search, hlo.splitlines())):
        kind, group = found["kind"], _group_size(found["rest"], devices)
        part, arrays = ["hidden", *_SCOPES.findall(found["rest"])][-1], []
        for element, sizes in _ARRAY.findall(found["result"]):
            shape = [int(size) for size in sizes.split(",") if size]
            if kind == "reduce-scatter":
                shape[int(re.findall(r"dimensions=\{(\d+)", found["rest"])[0])] *= group
            arrays.append((element, tuple(shape)))
        if kind == "all-to-all" and len(arrays) > 1:  # a piece for each device
            arrays = [(arrays[0][0], (len(arrays), *(n for n in arrays[0][1] if n > 1)))]
        for element, sizes in arrays:
            drawn_from = part == "logits" and sizes[-1:] == (vocab,)
            name = "int32" if element not in ("f", "bf") else "float32" if drawn_from else dtype
            yield Collective(kind, part, sizes, name, group)


def _no_attention(
    queries: jax.Array, *_: Any, value_dim: int | None = None, **__: Any
) -> jax.Array:
    """A result of attention's shape, which is quick to compile."""
    return queries[..., :value_dim]


def _compile(step: Step) -> list[Collective]:
    names, sizes = zip(*step.mesh, strict=True)
    devices = np.array(jax.devices()[: step.devices]).reshape(sizes)
    layout = Layout(Mesh(devices, names, (AxisType.Auto,) * len(names)), (1,), step.rules)
    params = Params(placing.shapes(step.config, layout, "float32", {}), step.config, layout=layout)
    bucket = step.bucket
    options = EngineOptions(max_num_seqs=bucket.rows, max_num_batched_tokens=bucket.tokens)
    spec = runner_spec(params, options)
    # These two stay within a device, and would take most of the time to compile.
    kernels = dataclasses.replace(
        spec.kernels,
        attention=Backend("xla", _no_attention),  # a name that runs any model
        draw=Backend("none", lambda logits, *_, **__: logits.argmax(1)),
    )
    traces: list[Any] = []
    spec = dataclasses.replace(spec, kernels=kernels, fused=True)
    tracer = warmup.Tracer(spec, 2, 0, lambda _, traced: traces.append(traced))
    warmup.dummy_step(tracer, [params.weights], bucket)
    (traced,) = traces
    compiled = traced.lower().compile({"xla_backend_optimization_level": 0})
    vocab = step.config.vocab_size + step.config.vocab_padding
    return list(parse(compiled.as_text(), step.dtype, step.devices, vocab))


@functools.cache
def _compile_elsewhere(steps: tuple[Step, ...]) -> list[list[Collective]]:
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    paths = str(Path(__file__).parents[2]), *filter(None, [kept.get("PYTHONPATH")])
    ours = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(max(s.devices for s in steps))}
    child = subprocess.run(
        [sys.executable, "-P", "-c", f"import {__name__} as module; module._answer()"],
        input=cloudpickle.dumps(steps),  # an architecture may be a notebook's own class
        capture_output=True,
        env=kept | ours | {"PYTHONPATH": os.pathsep.join(paths)},
    )
    if child.returncode:
        raise RuntimeError(f"The step did not compile:\n{child.stderr.decode()[-2000:]}")
    return pickle.loads(child.stdout)


def _answer() -> None:
    steps, out, sys.stdout = pickle.load(sys.stdin.buffer), sys.stdout, sys.stderr
    pickle.dump(list(map(_compile, steps)), out.buffer)


def collectives_of(steps: Sequence[Step]) -> list[list[Collective]]:
    split = tuple(dict.fromkeys(step for step in steps if step.devices > 1))
    found = dict(zip(split, _compile_elsewhere(split) if split else (), strict=True))
    return [found.get(step, []) for step in steps]
