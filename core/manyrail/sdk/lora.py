"""The contract for low-rank adapters."""

from manyrail.sdk.op import Op


class Lora(Op):
    name = "lora"
