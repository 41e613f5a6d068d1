"""The `ModelRunner` interface, and its implementations on llama.cpp and PyTorch."""
