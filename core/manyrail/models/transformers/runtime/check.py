"""Compares a model as the engine runs it with transformers' own forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from manyrail import sdk
from manyrail.models.transformers.description import AttentionCall, Description
from manyrail.models.transformers.runtime.errors import refuse_on_error
from manyrail.models.transformers.runtime.network import Merge, Network
from manyrail.reference.attention import Attention

_MAX_LENGTH = 12
_STEP_TOKENS = 16  # with padding: a size that platforms with static shapes have a bucket for
_TOLERANCE = 0.01  # of the logprobs' median absolute deviation
_MIN_LOGPROB = -1e4  # some models mask ids with a huge number, or with infinity
# Rounding can flip a router's near tie, so a model that differs on one pair gets a second.
_NUM_PAIRS = 2
_HOST = torch.device("cpu")


class _Pair(NamedTuple):
    """Two sequences, and transformers' logprobs for them."""

    token_ids: Tensor  # [2, length]
    logprobs: Tensor  # [2, length, vocab_size]

    def matches(self, logprobs: Tensor) -> bool:
        return logprobs_match(logprobs, self.logprobs)


class StartupCheck:
    """Runs two sequences side by side and in two chunks each, and raises `Unsupported`.

    Both sides compute in float32, so the tolerance is tight whatever the checkpoint's dtype.
    """

    def __init__(
        self, model: Any, description: Description, sinks: Sequence[Tensor | None]
    ) -> None:
        """Takes transformers' own results, so `model` must be untouched."""
        self._model = model
        self._description = description
        self._sinks = sinks
        length = min(_MAX_LENGTH, description.context.num_tokens)
        generator = torch.Generator().manual_seed(0)
        shape = (2 * _NUM_PAIRS, length)
        token_ids = torch.randint(description.vocab_size, shape, generator=generator)
        with refuse_on_error("transformers' own forward pass fails"), in_float32(model):
            logprobs = model(input_ids=token_ids, use_cache=False).logits.float().log_softmax(-1)
        if logprobs.isnan().any():
            raise sdk.Unsupported("transformers' own forward pass gives NaN")
        self._pairs = list(map(_Pair, token_ids.split(2), logprobs.split(2)))

    def check_steps(self, network: Network) -> None:
        """Checks that steps through paged attention compute the model."""
        problem = "it cannot run one token to a row, with position_ids"
        with refuse_on_error(problem), in_float32(self._model):
            if not any(pair.matches(self._run(network, pair, _HOST)) for pair in self._pairs):
                raise sdk.Unsupported(self._diagnose(network))

    def check_kernels(self, network: Network, device: torch.device, is_exact: bool) -> None:
        """Checks the model once its layers are our kernels: in full, if those round nothing."""
        with refuse_on_error("it fails on our linear layers"):
            for pair in self._pairs:
                logprobs = self._run(network, pair, device)
                if pair.matches(logprobs) if is_exact else not logprobs.isnan().any():
                    return
        raise sdk.Unsupported("it overflows its dtype, or reads its linear layers' weights itself")

    def _diagnose(self, network: Network) -> str:
        pair = self._pairs[0]
        logprobs = self._run(network, pair, _HOST, padding_position=0)
        if pair.matches(logprobs):
            return "its results depend on the length of the longest sequence"
        if torch.equal(logprobs, self._run(network, pair, _HOST, 0, has_positions=False)):
            return "it does not take positions from position_ids"
        return (
            "its logprobs differ from transformers' own, "
            "as when it keeps state outside attention or numbers its positions differently"
        )

    def _run(
        self,
        network: Network,
        pair: _Pair,
        device: torch.device,
        padding_position: int | None = None,
        has_positions: bool = True,
    ) -> Tensor:
        """Returns the pair's logprobs.

        Padding stands for a long request in the same step: the last token id, at the last position.
        """
        description = self._description
        if padding_position is None:
            padding_position = description.context.num_tokens - 1
        layers = [
            _ReferenceLayer(call, sinks, device, _MAX_LENGTH)
            for call, sinks in zip(description.attention_calls, self._sinks, strict=True)
        ]
        length = pair.token_ids.shape[1]
        logprobs = torch.empty_like(pair.logprobs)
        for chunks in _steps(length):
            rows = [row for row, chunk in enumerate(chunks) for _ in chunk]
            positions = [position for chunk in chunks for position in chunk]
            num_padding = _STEP_TOKENS - len(rows)
            input_ids = pair.token_ids[rows, positions].tolist()
            input_ids += [description.vocab_size - 1] * num_padding
            position_ids = torch.tensor(positions + [padding_position] * num_padding)
            if not has_positions:
                position_ids.zero_()

            for layer in layers:
                layer.plan(chunks)
            hidden_states = network.forward(
                torch.tensor(input_ids).to(device), position_ids.to(device), layers
            )
            logits = network.compute_logits(hidden_states).cpu()
            logprobs[rows, positions] = logits[: len(rows)].float().log_softmax(-1)
        return logprobs


def read_sinks(model: Any, description: Description) -> list[Tensor | None]:
    """Those of each attention call."""
    return [
        model.get_parameter(call.sinks).detach().float().flatten() if call.sinks else None
        for call in description.attention_calls
    ]


def logprobs_match(logprobs: Tensor, expected: Tensor) -> bool:
    """Judges each token's mean error. Medians set the scale, as unused ids lie far below."""
    expected = expected.clamp(min=_MIN_LOGPROB)
    spread = (expected - expected.median()).abs().median()
    errors = (logprobs.clamp(min=_MIN_LOGPROB) - expected).abs().mean(-1)
    return bool((errors <= _TOLERANCE * spread).all())


def run_one_step(model: Any, description: Description, token_ids: Tensor, merge: Merge) -> Tensor:
    """Takes over a model on the host, and returns the logprobs of a sequence that has images."""
    length = len(token_ids)
    calls = zip(description.attention_calls, read_sinks(model, description), strict=True)
    layers = [_ReferenceLayer(call, sinks, _HOST, length) for call, sinks in calls]
    for layer in layers:
        layer.plan([range(length)])
    network = Network(model, description)
    hidden_states = network.forward(token_ids, torch.arange(length), layers, merge)
    return network.compute_logits(hidden_states).float().log_softmax(-1)


def _steps(length: int) -> list[list[range]]:
    """The positions that each of two sequences has in each of two steps."""
    cuts = (length // 3, length // 2)
    return [[range(cut) for cut in cuts], [range(cut, length) for cut in cuts]]


class _ReferenceLayer:
    """The reference's paged attention, over a float32 cache with one block for each sequence."""

    def __init__(
        self, call: AttentionCall, sinks: Tensor | None, device: torch.device, block_size: int
    ) -> None:
        spec = sdk.AttentionSpec(
            num_layers=1,
            num_heads=call.num_heads,
            num_kv_heads=call.num_kv_heads,
            head_size=call.head_size,
            scale=call.scale,
            block_size=block_size,
            cache_dtype=torch.float32,
            sliding_window=call.sliding_window,
            soft_cap=call.soft_cap,
            has_sinks=sinks is not None,
        )
        context = sdk.OpContext(
            device, torch.float32, torch.int64, None, _build_nothing, _build_nothing
        )
        self._device = device
        self._block_size = block_size
        self._kernel = Attention(context, spec)
        if sinks is not None:
            self._kernel.load_sinks(0, sinks)
        self._kernel.allocate(2)

    def plan(self, chunks: Sequence[range]) -> None:
        size = self._block_size
        slots = [row * size + each for row, chunk in enumerate(chunks) for each in chunk]
        host = sdk.AttentionBatch(
            query_starts=np.cumsum([0, *map(len, chunks)]),
            sequence_lengths=np.array([chunk.stop for chunk in chunks]),
            block_tables=np.arange(len(chunks))[:, None],
            slots=np.array(slots),
        )
        tensors = [torch.from_numpy(array).to(self._device) for array in host]
        self._kernel.plan(host, sdk.AttentionBatch(*tensors))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._kernel.write(0, key, value)
        return self._kernel.attend(0, query)


def _build_nothing(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError("the reference's attention builds no other op")


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Widens each module's tensors only while it runs, so that memory holds no second model."""
    running: list[ExitStack] = []
    stacks = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    layers = {layer for stack in stacks for layer in stack}

    def widen(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        running.append(ExitStack())
        # A module may read a child's weight itself, and a layer any of its own.
        owners = module.modules() if module in layers else (module, *module.children())
        for owner in owners:
            tables: list[dict[str, Any]] = [owner._parameters, owner._buffers]
            for tensors in tables:
                for name, tensor in tensors.items():
                    if _is_narrow(tensor):
                        running[-1].callback(tensors.__setitem__, name, tensor)
                        tensors[name] = tensor.float()
        # A model may cast pixels to the dtype of a parameter that is not running.
        return tuple(each.float() if _is_narrow(each) else each for each in inputs)

    def restore(module: nn.Module, inputs: object, output: object) -> None:
        running.pop().close()

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield
