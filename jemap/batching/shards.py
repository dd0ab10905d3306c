"""Arrays that the caller has sharded by speaker: each device works on its own rows, and the answer lies as they do."""

from collections.abc import Callable
from typing import Any

import jax

from jemap.core.namespace import is_jax
from jemap.threads import in_parallel


def over_shards(function: Callable, shared: Any, arrays: Any) -> Any:
    """Under a trace: `function(shared, arrays)` on each device's own rows, if the arrays lie on a mesh."""
    leaves = jax.tree.leaves(arrays)
    shardings = [jax.typeof(leaf).sharding for leaf in leaves]
    sharding = max(shardings, key=lambda one: (one.spec[0] is not None, one.mesh.size))
    mesh, axes = sharding.mesh, sharding.spec[0]
    # Along automatic axes a trace cannot see how the arrays lie, and rows are the only cut that needs no traffic.
    if not axes and mesh.auto_axes and len(leaves[0]) % mesh.size == 0:
        axes = mesh.auto_axes
    if mesh.size <= 1 or mesh.manual_axes or not (axes or mesh.explicit_axes):
        return function(shared, arrays)
    whole, rows = jax.P(), jax.P(axes)
    if mesh.explicit_axes:
        shared = jax.reshard(shared, jax.NamedSharding(mesh, whole))
        arrays = jax.reshard(arrays, jax.NamedSharding(mesh, rows))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=(whole, rows), out_specs=rows, check_vma=False)
    return mapped(shared, arrays)


def on_any_mesh(function: Callable) -> Callable:
    """For a function that mixes rows, as a sort does: along explicit axes, XLA is left to place its work."""

    def placed(*arrays: Any) -> Any:
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays) if is_jax(leaf)]
        mesh = max(meshes, key=lambda one: one.size)
        if not mesh.explicit_axes:
            return function(*arrays)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.jit(jax.sharding.auto_axes(function, out_sharding=jax.P()))(*arrays)

    return placed


def per_shard(function: Callable, arrays: Any, like: jax.Array) -> Any:
    """Outside a trace: `function(device, first row, arrays)` on each device's own rows, which lie as `like`'s do."""
    sharding = like.sharding
    if isinstance(sharding, jax.NamedSharding):
        sharding = jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec[:1]))
    leaves, structure = jax.tree.flatten(jax.device_put(arrays, sharding))

    def on_device(shards: tuple) -> Any:
        own = jax.tree.unflatten(structure, [shard.data for shard in shards])
        return function(shards[0].device, shards[0].index[0].start or 0, own)

    def joined(*parts: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays((len(like), *parts[0].shape[1:]), sharding, parts)

    shards = list(zip(*(leaf.addressable_shards for leaf in leaves), strict=True))
    return jax.tree.map(joined, *in_parallel(on_device, shards, len(shards)))
