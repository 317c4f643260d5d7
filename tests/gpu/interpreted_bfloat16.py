"""Run by test_interpreter.py, in a process of its own: the interpreter's switch is for good."""

import os
import sys

import torch

from manyrail_kernels_triton.interpreter import start_interpreter

if sys.argv[1] == "mended":
    start_interpreter()
else:
    os.environ["TRITON_INTERPRET"] = "1"

import triton
import triton.language as tl


@triton.jit
def exercise(a, b, wide, cast, added, product):
    tile = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x, y = tl.load(a + tile), tl.load(b + tile)
    tl.store(cast + tile, tl.load(wide + tile).to(tl.bfloat16))
    tl.store(added + tile, x + y)
    tl.store(product + tile, tl.dot(x, y))


torch.manual_seed(0)
a, b, wide = torch.randn(32, 32).bfloat16(), torch.randn(32, 32).bfloat16(), torch.randn(32, 32)
wide[0, :4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.inf, 1e-40])  # two ties, and the ends
cast, added, product = torch.empty_like(a), torch.empty_like(a), torch.empty_like(wide)
exercise[(1,)](a, b, wide, cast, added, product)
print(
    torch.equal(cast, wide.bfloat16()),
    torch.equal(added, a + b),
    torch.allclose(product, a.float() @ b.float(), atol=1e-5),
)
