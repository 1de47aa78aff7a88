"""A bundle's graphs rewritten for other runtimes. Only `interface` is needed to run them, and it imports no ONNX."""
