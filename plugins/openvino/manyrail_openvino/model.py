"""The whole model: compiles a checkpoint's graphs, and runs the engine's steps on them."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_openvino import graph
from manyrail_openvino.cache import KVCache
from manyrail_openvino.runtime import ELEMENT_TYPES, ov, share
from manyrail_openvino.weights import DecoderWeights


class CompiledDecoder(sdk.WholeModel):
    """A Llama-like decoder. It is not invariant, since OpenVINO picks its kernels by shape."""

    features = frozenset({"quantization"})
    caches: list[KVCache]

    def __init__(self, checkpoint: sdk.Checkpoint, core: Any, device: str, threads: int) -> None:
        self._core = core
        self._device = device
        self._dtype = checkpoint.dtype
        self._weights = DecoderWeights(checkpoint)
        if checkpoint.cache_dtype != checkpoint.dtype:
            raise sdk.Unsupported("kv_cache_dtype must be auto, or the activations' dtype")
        self.weight_bytes = self._weights.num_bytes
        self._hidden_size = self._weights.hidden_size
        self._vocab_size = self._weights.vocab_size
        self.caches = [KVCache(spec) for spec in _cache_specs(self._weights, checkpoint)]
        self._properties = {
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # or every replica would take the same cores
            "INFERENCE_PRECISION_HINT": ELEMENT_TYPES[checkpoint.dtype],
            "KV_CACHE_PRECISION": ELEMENT_TYPES[checkpoint.cache_dtype],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32 if self._weights.round_inputs else 0,
        }

    def compile(self) -> None:
        specs = [cache.spec for cache in self.caches]
        element_type = ELEMENT_TYPES[self._dtype]
        self._body = self._new_request(graph.body_graph(self._weights, specs, element_type))
        self._head = self._new_request(graph.head_graph(self._weights, element_type))
        self._shared_weights = self._weights.dense_matrices  # the graphs have copied the others
        del self._weights
        self._step_input_names = [graph.step_input_names(group) for group in range(len(specs))]
        self._bound_blocks: list[Tensor | None] = [None] * len(specs)
        self._warm_up()

    def forward(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        inputs = {"token_ids": token_ids.numpy(), "positions": positions.numpy()}
        for group, cache in enumerate(self.caches):
            if cache.blocks is not self._bound_blocks[group]:
                self._bind_cache(group)
            inputs.update(zip(self._step_input_names[group], cache.step_inputs, strict=True))
        for name, array in inputs.items():
            self._body.set_tensor(name, ov.Tensor(array))
        return _infer(self._body, (len(token_ids), self._hidden_size), self._dtype)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        self._head.set_input_tensor(share(hidden_states))
        return _infer(self._head, (len(hidden_states), self._vocab_size), torch.float32)

    def _new_request(self, model: Any) -> Any:
        compiled = self._core.compile_model(model, self._device, self._properties)
        return compiled.create_infer_request()

    def _bind_cache(self, group: int) -> None:
        blocks = self.caches[group].blocks
        for layer, keys_and_values in enumerate(blocks):
            names = graph.cache_input_names(group, layer)
            for name, tensor in zip(names, keys_and_values, strict=True):
                self._body.set_tensor(name, share(tensor))
        self._bound_blocks[group] = blocks

    def _warm_up(self) -> None:
        """OpenVINO packs the weights in its first step. That also shows what the device can do."""
        zero = np.zeros(1, np.int32)
        batch: Any = sdk.AttentionBatch(np.arange(2, dtype=np.int32), zero + 1, zero[None], zero)
        for cache in self.caches:
            cache.allocate(1)
            cache.blocks.fill_(torch.inf)
            cache.plan(batch, batch)
        try:
            self.compute_logits(self.forward(torch.from_numpy(zero), torch.from_numpy(zero)))
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise sdk.Unsupported(f"its first step on {self._device} failed: {cause}") from error
        if any(cache.blocks.isinf().all() for cache in self.caches):
            raise sdk.Unsupported(f"{self._device} does not write to a KV cache in host memory")


def _cache_specs(weights: DecoderWeights, checkpoint: sdk.Checkpoint) -> list[sdk.AttentionSpec]:
    """One for each window, which is all that the layers of these families differ in."""
    layers_by_config = Counter(layer.attention for layer in weights.layers)
    return [
        sdk.AttentionSpec(
            num_layers=num_layers,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_size=config.head_size,
            scale=config.scale,
            block_size=checkpoint.block_size,
            cache_dtype=checkpoint.cache_dtype,
            sliding_window=config.sliding_window,
        )
        for config, num_layers in layers_by_config.items()
    ]


def _infer(request: Any, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Runs a graph, which writes its output straight into the tensor that is returned."""
    output = torch.empty(shape, dtype=dtype)
    request.set_output_tensor(share(output))
    request.infer(share_outputs=True)
    return output
