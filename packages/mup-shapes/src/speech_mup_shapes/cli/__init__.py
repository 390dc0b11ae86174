"""The `speech-mup-shapes` command."""
