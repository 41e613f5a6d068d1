"""Writes random-weight GGUF files shaped like real decision models.

llama.cpp's own converter writes the metadata and the `systemone` template, from a made-up `config.json`. This package
supplies the configurations, the vocabularies and the tensors. It replaces modules in `sys.modules`, so it runs in a
process of its own.

The answers in `tests/conformance/expected/` hold only for exactly these bytes, which is why there are two ways to seed
the weights and two to run the converter: the LFM, Granite and SmolVLM models use `metadata_steps.py`, and the Qwen and
ModernBERT ones `checkpoint.py`. To add a family, write a function like those in `qwen35_families.py`, and list it in
`__main__.py` and in `../catalogue.py`.
"""
