"""What this machine is, and whether each backend works on it."""
