"""Serves varied traffic on a GPU that does nothing, and prints the kernels that it had to compile.

Its argument is JSON: for each engine, a vendor, a model's folder, any image's marker, and settings.
"""

import json
import sys
from dataclasses import replace
from itertools import product
from unittest import mock

import torch
import triton
from PIL import Image

from benchmarks.null_driver import NullDriver
from manyrail import LLM, SamplingParams, sdk
from manyrail.discovery import discover
from manyrail.sampling_params import StructuredOutputsParams
from manyrail_platforms import cuda, xpu
from manyrail_platforms.gpu.platform import _TritonPlatform
from manyrail_platforms.gpu.vendor import GpuOptions

VENDORS = {"cuda": cuda.VENDOR, "xpu": xpu.VENDOR}
TABLES = {"cuda": "sm_90", "xpu": "pvc"}
DRAWS = [{"temperature": 0}, {"temperature": 0.7}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.1}]
EXTRAS = [
    {},
    {"logprobs": 0, "prompt_logprobs": 16},
    {"logprobs": 16, "frequency_penalty": 0.5, "allowed_token_ids": [0, 1]},
    {"logit_bias": {3: 1.0}, "min_tokens": 2, "prompt_logprobs": 1},
    {"repetition_penalty": 1.2, "bad_words": ["ab"]},
    {"structured_outputs": StructuredOutputsParams(regex="!+")},  # token 0
]
PARAMS = [SamplingParams(max_tokens=5, **draw, **extra) for draw, extra in product(DRAWS, EXTRAS)]
LENGTHS = [1, 2, 16, 33, 257, 1100]


class IdlePlatform(_TritonPlatform):
    """The real kernels and capabilities. Nothing is computed, so every token is 0."""

    device = torch.device("cpu")

    def capture(self):
        return lambda step: step


def serve(llm, image_marker):
    prompts = [{"prompt_token_ids": [0] * length, "cache_salt": str(length)} for length in LENGTHS]
    for params in PARAMS:
        llm.generate(prompts[1], params, use_tqdm=False)
    for prompt in prompts:
        llm.generate(prompt, SamplingParams(max_tokens=3, n=2), use_tqdm=False)
    llm.generate([prompts[index % 4] for index in range(len(PARAMS))], PARAMS, use_tqdm=False)
    for length, size in product((1, 600), ((30, 20), (200, 90))) if image_marker else ():
        image = {"image": [Image.new("RGB", size, length % 256)]}
        prompt = {"prompt": "a" * length + image_marker, "multi_modal_data": image}
        llm.generate(prompt, PARAMS[0], use_tqdm=False)


def compiled_kernels(vendor, folder, image_marker, settings):
    compiled.clear()
    plugins = discover()
    plugins.platforms[vendor] = replace(
        plugins.platforms[vendor],
        probe=lambda: sdk.Probe(True, "it does nothing"),
        create=lambda _: IdlePlatform(VENDORS[vendor], GpuOptions(), TABLES[vendor]),
    )
    sizes = {
        "max_model_len": 2048,
        "max_num_batched_tokens": 512,
        "kv_cache_memory_bytes": 64 << 20,
    }
    with mock.patch("manyrail.frontend.llm.discover", lambda: plugins):
        llm = LLM(folder, platform=vendor, host_cache_bytes=0, **sizes | settings)
    at_start_up = compiled.copy()
    compiled.clear()
    serve(llm, image_marker)
    return {"at start-up": at_start_up, "later": compiled.copy()}


compiled = []
# No kernel writes its outputs, some of which are indices.
torch.Tensor.new_empty = torch.Tensor.new_zeros
torch.empty = torch.zeros
torch.empty_like = torch.zeros_like
NullDriver().activate(compiles=False)
triton.knobs.runtime.jit_post_compile_hook = lambda **event: compiled.append(event["repr"])
print(json.dumps([compiled_kernels(*engine) for engine in json.loads(sys.argv[1])]))
