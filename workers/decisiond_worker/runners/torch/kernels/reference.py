"""Each kernel in plain PyTorch. A CPU runs these, and tests compare the Triton kernels with them."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_attention(
    queries: Tensor, key_cache: Tensor, value_cache: Tensor, tiles: Tensor, slot_table: Tensor
) -> Tensor:
    """Return causal attention for `queries`, which is [rows, heads, head_dim]. Rows outside every tile are undefined.

    A row of `tiles` is (query_start, query_count, table_offset, key_count), and is unused if `query_count` is 0. Its
    keys are in the cache slots `slot_table[table_offset:][:key_count]`, and its queries are the last of those tokens.
    A NaN key makes the output NaN for the queries that attend to it, and for no others. Values must be finite.
    """
    output = torch.empty_like(queries)
    for query_start, query_count, table_offset, key_count in tiles.tolist():
        if query_count:
            rows, slots = slice(query_start, query_start + query_count), slot_table[table_offset:][:key_count]
            mask = queries.new_ones(query_count, key_count, dtype=torch.bool).tril(key_count - query_count)
            inputs = queries[rows], key_cache.index_select(0, slots), value_cache.index_select(0, slots)
            query, keys, values = (tensor.float().transpose(0, 1)[None] for tensor in inputs)
            # The mask is added to the scores, so it would not hide a NaN key.
            is_nan_key = keys.sum((0, 1, 3)).isnan()
            keys = keys.nan_to_num() if (has_nan_key := is_nan_key.any()) else keys
            attended = functional.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
            output[rows] = attended[0].transpose(0, 1)
            if has_nan_key:
                output[rows][(mask & is_nan_key).any(1)] = torch.nan
    return output
