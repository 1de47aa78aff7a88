"""`make gpu-check`. Only `jobs` and `pack` import edgekit, so that the rest starts on any Python."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NOT_RUN_STATUS = 77
"""With which a job ends if this machine cannot run it. Its last line is the reason."""
