"""Converts the demo's checkpoints, Flan-T5 and SmolLM2, to Q8_0 GGUF files, without PyTorch."""
