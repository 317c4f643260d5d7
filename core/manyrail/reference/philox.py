"""The sampler's random stream, in integer tensor arithmetic that any device has."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


def gumbel_noise(streams: Tensor, vocab_size: int) -> Tensor:
    """`[rows, vocab_size]` of the noise that `DrawTokens` specifies."""
    seed_low, seed_high, position, sample = (streams.long() & _WORD).unsqueeze(-1).unbind(1)
    groups = torch.arange(-(-vocab_size // 4), device=streams.device).unsqueeze(0)
    words = philox([groups, position, sample, torch.zeros_like(sample)], [seed_low, seed_high])
    uniform = (torch.stack(words, dim=-1).flatten(1)[:, :vocab_size].float() + 0.5) * 2.0**-32
    return -torch.log(-torch.log1p(-uniform.clamp(max=1 - 2.0**-24)))


def philox(counter: list[Tensor], key: list[Tensor]) -> list[Tensor]:
    """Philox4x32-10. Each word is held in an int64, and the tensors broadcast."""
    for _ in range(_ROUNDS):
        # Products wrap around in int64, which leaves their 64 bits as an unsigned type would.
        first, second = counter[0] * _MULTIPLIERS[0], counter[2] * _MULTIPLIERS[1]
        counter = [
            ((second >> 32) & _WORD) ^ counter[1] ^ key[0],
            second & _WORD,
            ((first >> 32) & _WORD) ^ counter[3] ^ key[1],
            first & _WORD,
        ]
        key = [(word + step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter
