"""The id of a chain of tokens."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_core import UsageError

HashingModule = Callable[[Tensor, Tensor, Tensor], Tensor]
MAX_VOCAB = 2**32
_ROUNDS = ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31))
_UNSIGNED_ROUNDS = [(np.uint64(factor), np.uint64(shift)) for factor, shift in _ROUNDS]


class ChainHash:
    """The default `hashing_module`: a sum of one pseudo-random number for each token.

    id = sum over i of splitmix64(i * 2^32 + token[i]), modulo 2^64, as a signed integer

    `i` counts from 0, and splitmix64(n) is output n, also from 0, of the SplitMix64 generator
    seeded with 0. The empty chain has id 0. No token or place weighs another, as they do in a
    polynomial, so no pattern of tokens cancels out. It is not cryptographic.

    Any callable with the same arguments and result can take its place. Give it a `name`, which
    saved forests record. This one's is `splitmix64-sum-v1`.
    """

    name = "splitmix64-sum-v1"

    def __call__(self, ids: Tensor, lengths: Tensor, tokens: Tensor) -> Tensor:
        """The ids that chains have after each of `tokens`, as these are appended in turn.

        Args:
            ids: The chains' ids so far, `[*batch, 1]`. All arguments and the result are int64.
            lengths: How many tokens they have so far, `[*batch, 1]`.
            tokens: `[*batch, n]`, which is also the shape of the result.
        """
        if tokens.is_cpu and not torch.compiler.is_compiling():
            return torch.from_numpy(_with_numpy(ids.numpy(), lengths.numpy(), tokens.numpy()))
        return _with_torch(ids, lengths, tokens)


def _with_numpy(
    ids: NDArray[np.int64], lengths: NDArray[np.int64], tokens: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The ids by NumPy, which on a step's few hundred numbers takes a third of torch's time."""
    several = tokens.shape[-1] != 1
    places = lengths + np.arange(tokens.shape[-1]) if several else lengths
    z = ((places << 32) + tokens + 1).view(np.uint64)
    for factor, shift in _UNSIGNED_ROUNDS:
        z *= factor
        z ^= z >> shift
    return (z.cumsum(-1) if several else z).view(np.int64) + ids


def _with_torch(ids: Tensor, lengths: Tensor, tokens: Tensor) -> Tensor:
    places = lengths + torch.arange(tokens.shape[-1], device=tokens.device)
    z = (places << 32) + tokens + 1
    for factor, shift in _ROUNDS:
        z = z * signed(factor)
        z = z ^ ((z >> shift) & ((1 << (64 - shift)) - 1))  # the mask undoes the sign's spread
    return z.cumsum(-1) + ids


def signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number


def hash_name(module: HashingModule) -> str:
    return str(getattr(module, "name", getattr(module, "__qualname__", type(module).__qualname__)))


def extend_ids(module: HashingModule, ids: Tensor, lengths: Tensor, tokens: Tensor) -> Tensor:
    """Call a hashing module, which may be a user's, and check what it gives."""
    result = module(ids, lengths, tokens)
    if not (
        isinstance(result, Tensor) and result.shape == tokens.shape and result.dtype == torch.int64
    ):
        found = type(result).__name__
        if isinstance(result, Tensor):
            found = f"{result.dtype} of shape {list(result.shape)}"
        raise UsageError(
            "hashing_module(ids, lengths, tokens) must return the id after each token, "
            f"torch.int64 of shape {list(tokens.shape)}, not {found}"
        )
    return result


def prefix_ids(module: HashingModule, tokens: Tensor) -> Tensor:
    """The id of every prefix of chains that start in the first column."""
    empty = tokens.new_zeros(*tokens.shape[:-1], 1)
    return extend_ids(module, empty, empty, tokens)
