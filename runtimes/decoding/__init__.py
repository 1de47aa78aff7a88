"""The decode loop: draft a tree, verify it in one pass, commit."""
