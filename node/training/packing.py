"""A process's training state as JSON and the bytes of tensors. Unlike a pickle, neither can run code."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.distributed.tensor import DTensor

_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"Counter": Counter, "dict": dict}  # MultiStepLR keeps a Counter


class Stateful(Protocol):
    """A model, an optimizer, a scheduler, or anything else with their two methods."""

    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


State = Mapping[str, Stateful]


class Packed(NamedTuple):
    header: bytes
    tensors: list[torch.Tensor]

    @classmethod
    def empty(cls, header: bytes) -> "Packed":
        """With room for the tensors that `header` describes."""
        dtypes = {str(one): one for one in vars(torch).values() if isinstance(one, torch.dtype)}
        described = json.loads(header)["tensors"]
        return cls(header, [torch.empty(shape, dtype=dtypes[dtype]) for dtype, shape in described])

    def raw(self) -> Iterator[torch.Tensor]:
        """The bytes of each tensor that has any. Those of a contiguous one on the CPU are its own memory."""
        return (one.cpu().contiguous().view(-1).view(torch.uint8) for one in self.tensors if one.numel())


def pack(state: State) -> Packed:
    """It copies no tensor."""
    tensors: list[torch.Tensor] = []

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, DTensor):
            return ["shard", encode(value.to_local(), path), _layout(value), value.shape, value.stride()]
        if isinstance(value, torch.Tensor):
            tensors.append(value.detach())
            return ["tensor", len(tensors) - 1]
        if isinstance(value, Mapping):
            items = [[encode(key, path), encode(one, f"{path}[{key!r}]")] for key, one in value.items()]
            return ["Counter" if isinstance(value, Counter) else "dict", *items]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", *(encode(one, path) for one in value)]
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(
            f"{path} is a {type(value).__name__}: only tensors, numbers, strings and their lists, tuples and "
            "dicts can be sent to another process"
        )

    tree = encode({name: one.state_dict() for name, one in state.items()}, "state")
    described = [[str(one.dtype), one.shape] for one in tensors]
    return Packed(json.dumps({"tree": tree, "tensors": described}).encode(), tensors)


def unpack(packed: Packed, state: State) -> None:
    """Loads it into `state`. A shard goes on the mesh that the like of it has there."""
    like = {_layout(one): one for one in shards_in(state)}

    def decode(value: Any) -> Any:
        match value:
            case ["shard", local, layout, shape, stride]:
                if layout not in like:
                    raise ValueError(f"the state has a tensor sharded as {layout}, and the model has none")
                mesh, placements = like[layout].device_mesh, like[layout].placements
                return DTensor.from_local(
                    decode(local), mesh, placements, shape=torch.Size(shape), stride=tuple(stride)
                )
            case ["tensor", index]:
                return packed.tensors[index]
            case [kind, *items] if kind in _MAPPINGS:
                return _MAPPINGS[kind]({decode(key): decode(one) for key, one in items})
            case [kind, *items]:
                return _SEQUENCES[kind](map(decode, items))
        return value

    states = decode(json.loads(packed.header)["tree"])
    if states.keys() != state.keys():
        raise ValueError(f"the state to load has {sorted(states)}, and this program has {sorted(state)}")
    for name, one in state.items():
        one.load_state_dict(states[name])


def shards_in(state: State) -> Iterator[DTensor]:
    values: list[Any] = [one.state_dict() for one in state.values()]
    while values:
        if isinstance(value := values.pop(), DTensor):
            yield value
        elif isinstance(value, Mapping | list | tuple):
            values += value.values() if isinstance(value, Mapping) else value


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def as_bytes(raw: torch.Tensor) -> bytearray:
    """`Tensor.numpy` would need numpy."""
    data = bytearray(raw.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(raw)
    return data


def _layout(shard: DTensor) -> str:
    return f"{shard.placements} over {shard.device_mesh.mesh_dim_names}"
