"""What makes a pass fast on a GPU: compiled blocks, and one CUDA graph for each bucket of row counts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MAX_GPU_BATCH_TOKENS = 4096
# Past 128 rows, padding to the next bucket adds at most an eighth.
GPU_BUCKETS = (
    *range(16, 256, 16),
    *range(256, 512, 32),
    *range(512, 1024, 64),
    *range(1024, MAX_GPU_BATCH_TOKENS + 1, 128),
)


def compile_block[Result](block: Callable[..., Result], backend: Any = "inductor") -> Callable[..., Result]:
    """Compile `block` once for every bucket and cache size: the first dimension of its tensor arguments is dynamic."""
    compiled_block = torch.compile(block, fullgraph=True, dynamic=False, backend=backend)

    def call_block(*arguments: object) -> Result:
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.mark_dynamic(argument, 0)
        return compiled_block(*arguments)

    return call_block


class CudaGraphPool:
    """Captures graphs that share their memory. They must run one at a time, and keep no tensor that they allocate."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture_graph(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # Compilation, autotuning and cuBLAS's set-up happen on a first call, and cannot be captured.
            function()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph
