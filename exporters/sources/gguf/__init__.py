"""GGUF, llama.cpp's format, read as the checkpoint that it was converted from."""
