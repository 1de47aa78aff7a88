"""Calibrated rounding, pruning and fitting to a size. These need torch, and hold one sublayer at a time."""
