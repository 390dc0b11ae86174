import sys

from speech_finetune.cli.main import console

sys.exit(console())
