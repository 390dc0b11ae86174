"""The `speech-finetune` command. Nothing here imports torch, so that help comes at once."""
