"""The weights in Orbax: one flat tree by dotted path, with no mesh's copies or padding."""

import itertools
from pathlib import Path as FilePath
from typing import Any

import jax
import numpy as np

from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.files import ModelFiles
from atom_jax.checkpoints.manifest import WEIGHTS, Manifest
from atom_jax.kernels.quantized import Quantized
from atom_jax.models import ModelConfig, paths, placing
from atom_jax.models.paths import Path


def _checkpointer(multihost: bool) -> tuple[Any, Any]:
    """Orbax and a checkpointer. Unless `multihost`, that does not wait for the other hosts."""
    import orbax.checkpoint as ocp  # slow to import

    options, here = ocp.options.MultiprocessingOptions(), jax.process_index()
    if not multihost and jax.process_count() > 1:
        options = ocp.options.MultiprocessingOptions(here, {here}, f"host-{here}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp, ocp.Checkpointer(handler, multiprocessing_options=options)


def _named(path: Path, weight: Any) -> dict[str, Any]:
    """A weight's leaves, in order, by their names in the checkpoint."""
    leaves = jax.tree.leaves_with_path(weight)
    return {paths.dotted(path) + jax.tree_util.keystr(keys): leaf for keys, leaf in leaves}


def write(folder: FilePath, weights: dict[Path, Any], multihost: bool) -> None:
    """Write the weights into a save's subfolder. With `multihost`, every host must call it."""
    flat = {name: x for path, w in weights.items() for name, x in _named(path, w).items()}
    if jax.process_count() > 1 and not multihost:  # it refuses the arrays of one host
        flat = jax.tree.map(np.asarray, flat)
    _, checkpointer = _checkpointer(multihost)
    with checkpointer:
        checkpointer.save(folder.absolute() / WEIGHTS, flat)


def describe(weight: jax.Array | Quantized) -> dict[str, Any]:
    """A weight's entry in the manifest."""
    if isinstance(weight, Quantized):
        return {"shape": weight.shape, "form": weight.form._asdict()}
    return {"shape": weight.shape, "dtype": str(weight.dtype)}


class Reader:
    """Reads a save a layer at a time. Each device reads its own shard, if the shape allows."""

    def __init__(self, config: ModelConfig, files: ModelFiles, manifest: Manifest) -> None:
        self._manifest = manifest
        self._layout = paths.layout_of(config.unpadded)
        for path, (shape, _) in self._layout.items():
            found = manifest.weights.get(name := paths.dotted(path), {}).get("shape")
            if found != list(shape):
                raise CheckpointError(
                    f"{name} in {files.name} has the shape {found}, but the config calls for "
                    f"{list(shape)}. Check that config.json and hf_overrides belong to it."
                )
        self._folder = manifest.fetch(files, weights=True).absolute() / WEIGHTS

    def _saved(self, path: Path, wanted: Any) -> Any:
        """The shapes to ask Orbax for. A leaf that needs copies or padding is read whole."""
        (shape, axes), name = self._layout[path], paths.dotted(path)
        saved = paths.described(
            shape, axes, getattr(wanted, "dtype", None), self._manifest.form(name)
        )

        def placed(leaf: Any, target: Any) -> Any:
            sharding = target.sharding
            if leaf.shape != target.shape:
                sharding = sharding.update(spec=jax.P())
            return leaf.update(sharding=sharding)

        return jax.tree.map(placed, saved, wanted)

    def _restore(self, wanted: dict[str, Any]) -> dict[str, jax.Array]:
        ocp, checkpointer = _checkpointer(multihost=False)
        how = ocp.checkpoint_utils.construct_restore_args(wanted)
        request = ocp.args.PyTreeRestore(wanted, how, partial_restore=True)
        try:
            with checkpointer:
                found = checkpointer.restore(self._folder, request)
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax and TensorStore raise several unrelated types
            raise CheckpointError(
                f"{self._folder} is damaged ({str(error)[:200]}). Copy or download it again."
            ) from error
        if lost := [name for name in wanted if not isinstance(found.get(name), jax.Array)]:
            raise CheckpointError(f"{self._folder} has no {lost[0]}. Copy or download it again.")
        return found

    def __call__(self, wanted: dict[Path, Any]) -> Any:
        """Yield the wanted weights, in order."""
        for _, part in itertools.groupby(wanted, lambda path: path[: 1 + (path[0] == "layers")]):
            saved = {path: self._saved(path, wanted[path]) for path in part}
            found = self._restore({n: x for p, w in saved.items() for n, x in _named(p, w).items()})
            for path, weight in saved.items():
                leaves = [found.pop(name) for name in _named(path, weight)]
                weight = jax.tree.unflatten(jax.tree.structure(weight), leaves)
                axes = paths.label(weight, self._layout[path][1])
                yield jax.tree.map(placing.move, weight, wanted[path], axes)
