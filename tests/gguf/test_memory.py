"""Loading a quantized file holds no layer twice."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.gguf.support import metadata, write
from tests.support.checkpoints import VOCAB_SIZE

PEAK_MEMORY = Path(__file__).parents[1] / "checkpoints/peak_memory.py"
HIDDEN = 1024
INTERMEDIATE = 65_536


def zeros(kind, *shape):
    return np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8), kind


@pytest.mark.slow
def test_a_file_that_is_all_one_mlp_loads_in_little_more_than_its_size(tmp_path):
    norm = np.ones(HIDDEN, np.float32), Type.F32
    tensors = {
        "token_embd.weight": zeros(Type.Q6_K, VOCAB_SIZE, HIDDEN),
        "output_norm.weight": norm,
        "blk.0.attn_norm.weight": norm,
        "blk.0.attn_q.weight": zeros(Type.Q4_K, HIDDEN, HIDDEN),
        "blk.0.attn_k.weight": zeros(Type.Q4_K, HIDDEN // 2, HIDDEN),
        "blk.0.attn_v.weight": zeros(Type.Q4_K, HIDDEN // 2, HIDDEN),
        "blk.0.attn_output.weight": zeros(Type.Q4_K, HIDDEN, HIDDEN),
        "blk.0.ffn_norm.weight": norm,
        "blk.0.ffn_gate.weight": zeros(Type.Q4_K, INTERMEDIATE, HIDDEN),
        "blk.0.ffn_up.weight": zeros(Type.Q4_K, INTERMEDIATE, HIDDEN),
        "blk.0.ffn_down.weight": zeros(Type.Q6_K, HIDDEN, INTERMEDIATE),
    }
    sizes = {
        "llama.embedding_length": HIDDEN,
        "llama.feed_forward_length": INTERMEDIATE,
        "llama.block_count": 1,
    }
    file = write(tmp_path / "wide.gguf", metadata() | sizes, tensors)

    peak = int(subprocess.check_output([sys.executable, PEAK_MEMORY, file]))

    # Code and one read take a quarter of so small a file. Any one matrix, unpacked, adds a third.
    assert 1 < peak / file.stat().st_size < 1.45
