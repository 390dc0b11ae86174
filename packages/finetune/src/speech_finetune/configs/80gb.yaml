# All the weights learn, in float32 under autocast, and nothing is computed twice.
data:
  batch_size: auto
