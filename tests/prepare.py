"""Builds what the tests share, before they run side by side. It does nothing once all is built."""

from tests.llama_server import program
from tests.models import flan_t5, smollm2, tiny_model

if __name__ == "__main__":
    tiny_model("lfm2-d1")
    smollm2()
    for size in ("small", "base"):
        flan_t5(size)
    program()
