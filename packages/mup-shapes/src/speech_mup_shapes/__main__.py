import sys

from speech_mup_shapes.cli.main import main

sys.exit(main())
