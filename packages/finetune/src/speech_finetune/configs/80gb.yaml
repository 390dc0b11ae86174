# All the weights learn, in float32 under autocast, without activation checkpointing.
data:
  batch_size: auto
