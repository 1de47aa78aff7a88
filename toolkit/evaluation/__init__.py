"""Measures what a bundle has lost against its source model, beside its size and speed."""
