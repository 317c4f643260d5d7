"""Tiny GGUF files, from the `gguf` package's writer and quantizers."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.support.checkpoints import BOS, CHAT_TEMPLATE, EOS, VOCAB_SIZE, byte_tokenizer

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "vocab_size": VOCAB_SIZE,
}
END_OF_TURN = 259


def metadata():
    """Of a Llama with `SIZES`, whose tokens are bytes and "hi"."""
    tokens = [*byte_tokenizer().convert_ids_to_tokens(range(258)), "hi", "<|eot_id|>", "<think>"]
    return {
        "llama.embedding_length": 64,
        "llama.feed_forward_length": 96,
        "llama.block_count": 2,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.context_length": 128,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 1, 3, 4],
        "tokenizer.ggml.merges": ["h i"],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def llama_tensors(model, type_of=lambda _: Type.F32):
    """Stores a transformers model, and leaves it with the weights that the file then holds."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, parameter in model.named_parameters():
        stored, values = names.get_name(name, (".weight",)), parameter.numpy()
        kind = type_of(stored) if values.ndim == 2 else Type.F32
        data = gguf.quantize(values.copy(), kind)
        values[:] = gguf.dequantize(data, kind)
        if "attn_q" in stored or "attn_k" in stored:  # heads of 16, whose halves are interleaved
            data = data.reshape(-1, 2, 8, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        tensors[stored] = np.ascontiguousarray(data), kind
    return tensors


def write(path, values, tensors, architecture="llama", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
