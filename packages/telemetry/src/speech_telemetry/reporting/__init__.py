"""Reading what was recorded. Nothing here imports torch or OneLogger."""
