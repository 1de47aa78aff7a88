"""EAGLE (arXiv:2401.15077), EAGLE-3 (arXiv:2503.01840) and MTP: a small decoder that drafts from hidden states."""

from edgekit.runtimes.drafters.draft_model import ModelDrafter


class EagleDrafter(ModelDrafter):
    """A row takes a state and the token after it: the target's state for the text, and its own for a guess."""

    shift = 1
