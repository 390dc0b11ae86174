import sys

from speech_oomptimizer.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
