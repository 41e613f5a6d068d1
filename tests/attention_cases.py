"""Inputs on which the Triton attention kernel is compared with its reference, on a GPU or in Triton's interpreter."""

import torch

from decisiond_worker.runners.torch.kernels import reference

# (query heads, KV heads, head size): d1-3B's group size and head size, the tiny model's, and a group that is padded.
SHAPES = [(8, 2, 64), (4, 2, 32), (3, 1, 128)]
MAX_RELATIVE_ERRORS = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
# (cached tokens, new tokens): lengths on both sides of the boundaries of a tile and of a block of keys.
CHUNKS = [(0, 1), (0, 37), (63, 1), (60, 16), (150, 19)]
NUM_SLOTS = 512


def measure_attention_error(shape, dtype_name, device):
    # Imported here, so that the caller can select Triton's interpreter first.
    from decisiond_worker.runners.torch.kernels import attention

    generator = torch.Generator().manual_seed(0)
    num_heads, num_kv_heads, head_dim = shape
    slot_table = 1 + torch.randperm(NUM_SLOTS - 1, generator=generator)[: sum(map(sum, CHUNKS))]
    tiles, num_rows, table_offset = [(0, 0, 0, 0)], 0, 0
    for num_cached, num_new in CHUNKS:
        for start in range(0, num_new, attention.TILE_TOKENS):
            end = min(start + attention.TILE_TOKENS, num_new)
            tiles.append((num_rows + start, end - start, table_offset, num_cached + end))
        num_rows += num_new
        table_offset += num_cached + num_new
    # Slots outside the table hold NaN, as they may after another request has overflowed.
    caches = torch.full((2, NUM_SLOTS, num_kv_heads, head_dim), torch.nan)
    caches[:, 0] = 0
    caches[:, slot_table] = torch.randn(2, len(slot_table), num_kv_heads, head_dim, generator=generator)
    # So does the last key of a chunk, which only that chunk's last query attends to.
    caches[0, slot_table[-1]] = torch.nan
    queries = 2 * torch.randn(num_rows, num_heads, head_dim, generator=generator)
    inputs = [tensor.to(device, getattr(torch, dtype_name)) for tensor in (queries, *caches)]
    indices = [tensor.to(device, torch.int32) for tensor in (torch.tensor(tiles), slot_table)]
    actual = attention.compute_attention(*inputs, *indices).float()
    expected = reference.compute_attention(*(tensor.float() for tensor in inputs), *indices)
    errors = (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert actual[-1].isnan().all() and expected[-1].isnan().all()
    return errors[:-1].nan_to_num(torch.inf).max().item()
