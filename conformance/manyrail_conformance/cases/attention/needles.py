"""Where the sampled queries of a large step look, and what sparse ones select."""

import numpy as np

from manyrail_conformance.cases.attention.config import Sparsity

_POWERS_OF_TWO = 2 ** np.arange(3, 31)
_NUM_DRAWS = 3


def places_to_look(rng: np.random.Generator, visible: range) -> np.ndarray:
    """Entries that a kernel is likely to lose: at the ends, at powers of two, and anywhere.

    The powers count from the sequence's start and from both ends of what the query sees. The
    largest matter most, since a limit that loses a nearer entry also loses those.
    """
    first, last = visible[0], visible[-1]
    places = [first, last, *rng.integers(first, last + 1, _NUM_DRAWS)]
    for powers in (_POWERS_OF_TWO, first + _POWERS_OF_TWO, last - _POWERS_OF_TWO):
        powers = powers[(first < powers) & (powers < last)]
        for power in (*powers[-1:], *rng.permutation(powers)[:1]):
            places += [power - 1, power]
    return np.array(places)


def spread_selection(
    rng: np.random.Generator, num_choices: np.ndarray, sparsity: Sparsity
) -> np.ndarray:
    """`[tokens, heads, top_k]`: a random choice from each of `top_k` equal parts of a token's."""
    *heads, top_k = sparsity.shape
    num_choices = num_choices[:, None, None]
    bounds = np.arange(top_k + 1) * np.maximum(num_choices, top_k) // top_k
    shares = rng.random((len(num_choices), int(np.prod(heads)), top_k))
    selection = bounds[..., :-1] + (shares * np.diff(bounds)).astype(int)
    return np.where(selection < num_choices, selection, -1)


def include(selection: np.ndarray, choices: np.ndarray, num_choices: int) -> None:
    """Puts `choices` in their parts of one token's `spread_selection`, unless they share one."""
    top_k = selection.shape[-1]
    parts = ((choices + 1) * top_k - 1) // max(num_choices, top_k)
    np.put_along_axis(selection, parts, choices, axis=-1)


def selected_entries(selection: np.ndarray, span: int, visible: range) -> np.ndarray:
    """The entries in the spans that one head has selected."""
    entries = (selection[selection >= 0, None] * span + np.arange(span)).ravel()
    return np.extract(entries < visible.stop, entries)
