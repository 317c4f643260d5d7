"""The contract for traffic between ranks."""

from manyrail.sdk.op import Op


class Collectives(Op):
    name = "collectives"
