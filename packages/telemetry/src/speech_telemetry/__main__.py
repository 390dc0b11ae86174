import sys

from speech_telemetry.cli import main

sys.exit(main())
