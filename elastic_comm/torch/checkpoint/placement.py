"""Where a worker's shard lies in its tensor."""

import json
from typing import Any, NamedTuple

# The entry of a sharded state that has them all, as JSON.
PLACEMENTS = "elastic_comm.placements"


class Placement(NamedTuple):
    axes: tuple[str, ...]  # Of the mesh.
    kinds: tuple[str, ...]  # PyTorch's placement along each of those.
    shape: tuple[int, ...]  # Of the whole tensor, as is `stride`.
    stride: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def on(cls, mesh: Any, kinds: Any, shape: Any, stride: Any) -> "Placement":
        """Each axis of the mesh cuts as `torch.chunk` does.

        FSDP2 cuts what tensor parallelism has left, and says so with a `split_factor`.
        """
        offset, size = [0] * len(shape), list(shape)
        cuts = zip(kinds, mesh.shape, mesh.get_coordinate(), strict=True)
        for kind, parts, index in sorted(cuts, key=lambda cut: hasattr(cut[0], "split_factor")):
            if (axis := getattr(kind, "dim", None)) is not None:
                length = -(-size[axis] // parts)
                start = min(index * length, size[axis])
                offset[axis], size[axis] = offset[axis] + start, min(length, size[axis] - start)
        numbers = (tuple(each) for each in (shape, stride, offset, size))
        return cls(tuple(mesh.mesh_dim_names or ()), tuple(map(repr, kinds)), *numbers)


def placements_from(text: str) -> dict[str, Placement]:
    return {path: Placement(*map(tuple, each)) for path, each in json.loads(text).items()}
