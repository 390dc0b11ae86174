"""How `evaluate` and `translate` decode unless told otherwise. Exports carry the beam's size."""

BATCH_SIZE = 8
BEAM_SIZE = 5
