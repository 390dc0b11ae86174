"""Several runs in the same processes, which spares each its own start. It takes a JSON list."""

import json
import sys

from speech_finetune.cli.main import main

from interpreter import mend_interpreter

mend_interpreter()
for words in json.loads(sys.argv[1]):
    print("exit", main(words), flush=True)
