"""The hashes of the Bloom filter that `bloom.lua` keeps in Redis. They are a stored format."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_SALTS = np.array([0x9E3779B97F4A7C15, 0x3C6EF372FE94F82A, 0xDAA66D2C7DDF743F], np.uint64)


def hash_keys(keys: Sequence[int]) -> NDArray[np.uint64]:
    """Return a row of three 42-bit hashes `(a, b, c)` for each of `keys`.

    In slice `i` of `m` bits, the key has bit `(a + i*b + i*i*c) % m`. With only two hashes, keys
    would collide in every slice more often than the error rate allows. At 42 bits the sum is exact
    in a double, which is Lua's only number type.
    """
    words = np.array(keys, np.int64).view(np.uint64)[:, np.newaxis] + _SALTS
    # This is the finalizer of SplitMix64.
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    return (words ^ (words >> 31)) >> 22
