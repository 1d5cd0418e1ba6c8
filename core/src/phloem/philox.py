"""The random bits of dropout: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).

Element `i`, counted in C order, takes word `i % 4` of the block whose counter is `i // 4`. The
counter fills the first two of its four words, and the seed the key's two, the low half first.
"""

import numpy as np
from numpy.typing import NDArray

__all__ = ["KEY_STEPS", "MULTIPLIERS", "ROUNDS", "threshold", "words"]

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
_LOW_32_BITS = 2**32 - 1


def threshold(p: float) -> int:
    """The smallest word whose element is kept.

    Parameters
    ----------
    p
        The probability of dropping an element, from 0 to 1.

    Returns
    -------
    int
        From 0 to 2**32, so for `p` = 1 it needs 33 bits.
    """
    return round(p * 2**32)


def words(seed: int, start: int, stop: int) -> NDArray[np.uint64]:
    """The random words of a range of elements.

    Parameters
    ----------
    seed
        The key, from 0 to 2**64 - 1.
    start, stop
        The range of element indices in C order. `stop` is excluded.

    Returns
    -------
    ndarray of uint64
        One 32-bit word for each element.

    >>> [hex(word) for word in words(0, 0, 4)]
    ['0x6627e8d5', '0xe169c58d', '0xbc57ac4c', '0x9b00dbd8']
    """
    counter = np.arange(start // 4, (stop + 3) // 4, dtype=np.uint64)
    a, b, c, d = counter & _LOW_32_BITS, counter >> 32, counter & 0, counter & 0
    keys = [seed & _LOW_32_BITS, seed >> 32]
    for _ in range(ROUNDS):
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b, c, d = (
            second >> 32 ^ b ^ keys[0],
            second & _LOW_32_BITS,
            first >> 32 ^ d ^ keys[1],
            first & _LOW_32_BITS,
        )
        keys = [key + step & _LOW_32_BITS for key, step in zip(keys, KEY_STEPS, strict=True)]
    return np.stack([a, b, c, d], axis=1).ravel()[start % 4 :][: stop - start]
