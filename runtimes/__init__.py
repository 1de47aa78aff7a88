"""Bundle in, tokens out."""
