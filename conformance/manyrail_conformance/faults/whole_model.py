"""Platforms that supply the whole model, and get it wrong. Only the engine's cases can tell."""

from torch import Tensor

from manyrail import sdk
from manyrail_conformance.faults.correct_whole_model import Llama, WholeModelPlatform
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


@caught_by("engine/chunked/llama/float32")
class RestartsPositions(WholeModelPlatform):
    """A whole model counts a chunk's positions from 0, as if each were a whole prompt."""

    class Model(Llama):
        def forward(self, token_ids: Tensor, positions: Tensor) -> Tensor:
            starts = self.attention.batch.query_starts
            lengths = starts.diff()
            first_positions = positions[starts[:-1]] * (lengths > 1)
            return super().forward(
                token_ids, positions - first_positions.repeat_interleave(lengths)
            )


@caught_by("engine/cached/llama/float32")
class AssumesNewBlocks(WholeModelPlatform):
    """A whole model clears a prompt's first block, even if it came from the prefix cache."""

    class Model(Llama):
        def forward(self, token_ids: Tensor, positions: Tensor) -> Tensor:
            first_blocks = set(self.attention.batch.block_tables[:, 0].tolist())
            is_prefill = len(token_ids) > len(first_blocks)
            if is_prefill:
                self.attention.blocks[:, :, list(first_blocks)] = 0
            return super().forward(token_ids, positions)


@caught_by("engine/any_family")
class RefusesEverything(WholeModelPlatform):
    """A platform refuses every model, so that no engine case runs."""

    def load_model(self, checkpoint: sdk.Checkpoint) -> sdk.WholeModel:
        raise sdk.Unsupported("it compiles nothing")
