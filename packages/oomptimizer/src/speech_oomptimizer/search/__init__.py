"""Finding a batch size from probes. Nothing here imports torch."""
