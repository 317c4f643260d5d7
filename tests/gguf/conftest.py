import pytest
import torch
import transformers

from tests.gguf.support import SIZES, llama_tensors, metadata, write


@pytest.fixture
def model():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter.normal_(float(parameter.ndim == 1), 0.17, generator=generator)
    return model


@pytest.fixture
def tensors(model):
    return llama_tensors(model)


@pytest.fixture
def file(tensors, tmp_path):
    return write(tmp_path / "tiny.gguf", metadata(), tensors)
