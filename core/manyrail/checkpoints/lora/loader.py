"""Reads a PEFT adapter, and checks that it fits a model. Imports no torch."""

import hashlib
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from manyrail.checkpoints.hub_access import HubAccess
from manyrail.checkpoints.lora.config import AdapterConfig
from manyrail.checkpoints.model_config import LoraTarget, ModelConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.sdk.errors import CheckpointError

_CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
ADAPTER_FILES = (_CONFIG_FILE, _WEIGHTS_FILE)

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LORA_WEIGHT = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_MODEL_PREFIXES = re.compile(r"^((model|transformer|language_model|text_model)\.)*")
_AUDIO_TOWER = re.compile(r"\.(audio_tower|embed_audio)\.")
_TOWER = re.compile(
    r"\.(\w+_tower|vision_\w+|visual|\w+_projector|connector|embed_(vision|audio))\."
)
_EXPERT_OR_ROUTER = re.compile(r"\.((shared_)?experts|gate|router)(\.|$)")


class StoredMatrix(NamedTuple):
    """A `lora_A` or `lora_B` matrix, as raw bytes."""

    dtype: str
    shape: tuple[int, ...]
    data: bytearray


class StoredUpdate(NamedTuple):
    """One module's LoRA weights. They add `scale * x @ a.T @ b.T`."""

    target: LoraTarget
    a: StoredMatrix
    b: StoredMatrix
    scale: float


class StoredAdapter(NamedTuple):
    """A validated adapter, and the SHA-256 digest of its weights and scales."""

    digest: str
    updates: list[StoredUpdate]
    changes_vision_tower: bool
    """`updates` leave the towers out, which is exact for text but not for an image."""


def local_folder(name: str) -> Path | None:
    """Returns the adapter's local folder, or None if the name can only be a hub repository."""
    # Unlike pathlib's, these functions take any name without raising.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path).absolute()
    if os.path.exists(path) or not _HUB_NAME.fullmatch(name):  # noqa: PTH110
        raise CheckpointError(f"{name!r} is not a folder")
    return None


def download_adapter(access: HubAccess, name: str) -> Path:
    """Downloads an adapter from the hub, and returns its folder in the cache."""
    from manyrail.checkpoints import hub

    snapshot = hub.open_snapshot(access, name, None, [_CONFIG_FILE])
    if snapshot is None:
        raise CheckpointError(f"{name} has no {_CONFIG_FILE}")
    if hub.fetch(access, name, snapshot.folder, _WEIGHTS_FILE) is None:
        raise CheckpointError(f"{name} has no {_WEIGHTS_FILE}; adapter_model.bin is not read")
    return snapshot.folder


def read_adapter(folder: Path, model: ModelConfig, max_rank: int) -> StoredAdapter:
    """Reads an adapter, and validates it against the model.

    The digest covers the very bytes that are returned, even if the files change meanwhile.
    """
    values = ModelSource(folder).read_json(_CONFIG_FILE)
    if values is None:
        raise CheckpointError(f"{folder} has no {_CONFIG_FILE}")
    config = AdapterConfig(values)
    targets = model.lora_targets
    content = _read_weights(folder)
    tensors = _deserialize(content)
    updates = {}
    for module, pair in sorted(_matrices_by_module(tensors).items()):
        name = _MODEL_PREFIXES.sub("", model.rename_module(f"{module}.")).removesuffix(".")
        if name not in targets:
            raise CheckpointError(f"it adapts {module!r}, {_why_not_a_target(name, model)}")
        if name in updates:
            raise CheckpointError(f"it adapts {name} twice")
        updates[name] = _validate_update(module, pair, targets[name], config, max_rank)
    if not updates:
        raise CheckpointError(f"{_WEIGHTS_FILE} adapts nothing in this model")
    digest = hashlib.sha256(content)
    digest.update(repr([update.scale for update in updates.values()]).encode())
    return StoredAdapter(digest.hexdigest(), [*updates.values()], _changes_vision_tower(tensors))


def _read_weights(folder: Path) -> bytes:
    path = folder / _WEIGHTS_FILE
    if not path.is_file():
        has_bin_file = (folder / "adapter_model.bin").exists()
        advice = "; adapter_model.bin is not read" if has_bin_file else ""
        raise CheckpointError(f"{folder} has no {_WEIGHTS_FILE}{advice}")
    return path.read_bytes()


def _deserialize(content: bytes) -> dict[str, Any]:
    try:
        return dict(safetensors.deserialize(content))
    except safetensors.SafetensorError as error:
        is_pointer = content.startswith(b"version https://git-lfs")
        reason = "it is only a pointer; run `git lfs pull`" if is_pointer else error
        raise CheckpointError(f"cannot read {_WEIGHTS_FILE}: {reason}") from None


def _changes_vision_tower(tensors: dict[str, Any]) -> bool:
    """Training on text alone leaves a tower's `lora_B` at zero, which changes nothing."""
    return any(
        any(tensor["data"])
        for name, tensor in tensors.items()
        if _TOWER.search(name) and not _AUDIO_TOWER.search(name) and ".lora_A." not in name
    )


def _matrices_by_module(tensors: dict[str, Any]) -> dict[str, dict[str, StoredMatrix]]:
    pairs: dict[str, dict[str, StoredMatrix]] = defaultdict(dict)
    for name, tensor in sorted(tensors.items()):
        if _TOWER.search(name):
            continue
        match = _LORA_WEIGHT.fullmatch(name)
        if match is None:
            raise CheckpointError(
                f"the tensor {name!r} is not supported: only lora_A and lora_B of linear layers are"
            )
        dtype = _DTYPES.get(tensor["dtype"])
        if dtype is None:
            raise CheckpointError(
                f"{name!r} is stored as {tensor['dtype']}, which is not supported"
            )
        module, side = match.groups()
        pairs[module][side] = StoredMatrix(dtype, tuple(tensor["shape"]), tensor["data"])
    return pairs


def _why_not_a_target(name: str, model: ModelConfig) -> str:
    if name == "lm_head":
        return "but adapters on the head are not supported"
    if _EXPERT_OR_ROUTER.search(name):
        return "but adapters on experts and routers are not supported"
    described = f"{model.family} model of {model.num_layers} layers"
    return f"which this {described} does not have, or cannot adapt"


def _validate_update(
    module: str,
    pair: dict[str, StoredMatrix],
    target: LoraTarget,
    config: AdapterConfig,
    max_rank: int,
) -> StoredUpdate:
    rank = config.rank(module)
    output_size = sum(target.output_sizes.values())
    expected_shapes = {"A": (rank, target.input_size), "B": (output_size, rank)}
    for side, shape in expected_shapes.items():
        if side not in pair:
            raise CheckpointError(f"{module} lacks its lora_{side}")
        if pair[side].shape != shape:
            raise CheckpointError(
                f"{module}.lora_{side} has the shape {pair[side].shape}, "
                f"but this model needs {shape} at rank {rank}"
            )
    if rank > max_rank:
        raise CheckpointError(f"{module} has the rank {rank}, but max_lora_rank is {max_rank}")
    return StoredUpdate(target, pair["A"], pair["B"], config.scale(module))
