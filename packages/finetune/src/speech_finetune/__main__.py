import sys

from speech_finetune.cli.main import main

sys.exit(main())
