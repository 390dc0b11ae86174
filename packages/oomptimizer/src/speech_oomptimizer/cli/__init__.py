"""The `speech-oomptimizer` command."""
