"""Drafters on their way into a bundle: reading published ones, trimming their heads, and judging them."""
