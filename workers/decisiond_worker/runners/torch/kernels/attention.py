"""Causal attention in Triton, for packed queries whose keys are listed in a slot table."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_TOKENS = 16
_LOG2_E = math.log2(math.e)


@triton.jit  # type: ignore[untyped-decorator]
def attention_kernel(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,
    slot_table: tl.tensor,
    scale: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    tile, kv_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    query_start, query_count = tl.load(tile), tl.load(tile + 1)
    table_offset, key_count = tl.load(tile + 2), tl.load(tile + 3)
    if query_count > 0:
        # All query heads of one KV head share a program, so that a tile of 16 tokens fills a 64-row matrix product.
        rows, dims = tl.arange(0, TILE_TOKENS * BLOCK_GROUP), tl.arange(0, HEAD_DIM)
        tokens, heads = rows // BLOCK_GROUP, rows % BLOCK_GROUP
        offsets = (((query_start + tokens) * NUM_KV_HEADS + kv_head) * GROUP_SIZE + heads)[:, None] * HEAD_DIM + dims
        row_mask = ((tokens < query_count) & (heads < GROUP_SIZE))[:, None]
        query = tl.load(queries + offsets, mask=row_mask, other=0.0)
        last_keys = key_count - query_count + tokens
        row_max = tl.full([TILE_TOKENS * BLOCK_GROUP], float("-inf"), tl.float32)
        row_sum = tl.zeros([TILE_TOKENS * BLOCK_GROUP], tl.float32)
        accumulator = tl.zeros([TILE_TOKENS * BLOCK_GROUP, HEAD_DIM], tl.float32)
        for block_start in range(0, key_count, BLOCK_KEYS):
            columns = block_start + tl.arange(0, BLOCK_KEYS)
            # Past the end this reads the zero slot. Any other could hold NaN, which a weight of 0 would not cancel.
            slots = tl.load(slot_table + table_offset + columns, mask=columns < key_count, other=0).to(tl.int64)
            cache_offsets = (slots * NUM_KV_HEADS + kv_head)[:, None] * HEAD_DIM + dims
            keys, values = tl.load(key_cache + cache_offsets), tl.load(value_cache + cache_offsets)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
            scores = tl.where(columns[None, :] <= last_keys[:, None], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            accumulator *= decay[:, None]
            accumulator = tl.dot(weights.to(values.dtype), values, accumulator, input_precision="ieee")
            row_sum, row_max = row_sum * decay + tl.sum(weights, 1), new_max
        tl.store(output + offsets, (accumulator / row_sum[:, None]).to(query.dtype), mask=row_mask)


def get_kernel_constants(num_heads: int, num_kv_heads: int, head_dim: int, element_size: int) -> dict[str, int]:
    group_size = num_heads // num_kv_heads
    return {
        "NUM_KV_HEADS": num_kv_heads,
        "GROUP_SIZE": group_size,
        "HEAD_DIM": head_dim,
        "TILE_TOKENS": TILE_TOKENS,
        "BLOCK_GROUP": triton.next_power_of_2(group_size),
        # The pipelined key and value blocks must fit in 99 KiB of shared memory, which is all that sm_89 has.
        "BLOCK_KEYS": 64 if head_dim * element_size <= 128 else 32,
    }


def compute_attention(
    queries: Tensor, key_cache: Tensor, value_cache: Tensor, tiles: Tensor, slot_table: Tensor
) -> Tensor:
    """As `reference.compute_attention`, for contiguous tensors of one dtype and tiles of at most `TILE_TOKENS`."""
    _, num_heads, head_dim = queries.shape
    num_kv_heads = key_cache.shape[1]
    output = torch.empty_like(queries)
    constants = get_kernel_constants(num_heads, num_kv_heads, head_dim, queries.element_size())
    attention_kernel[len(tiles), num_kv_heads](
        queries, key_cache, value_cache, output, tiles, slot_table, _LOG2_E / math.sqrt(head_dim), **constants
    )
    return output
