"""The llama.cpp runner, and the tokenizer and media encoders that both runners use. Only this imports `llama_cpp`."""
