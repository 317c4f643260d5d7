"""A sum whose bits depend on neither the thread count nor the tensor's other dimensions."""

from torch import Tensor


def pairwise_sum_(terms: Tensor) -> Tensor:
    """Sums over the first dimension, in one fixed order. The result is a view of `terms`."""
    count = len(terms)
    while count > 1:
        half = count // 2
        terms[:half].add_(terms[count - half : count])
        count -= half
    return terms[0]
