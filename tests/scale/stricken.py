"""`detox-lm`, which meets a real signal or a full disk at a chosen moment: stricken.py MOMENT BLOW ARGUMENT...

MOMENT is `PATTERN#N`: just before the Nth file or folder whose path matches is moved into place. `step#N` is in the
middle of that step. Only the last process is struck.
"""

import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

from detox.cli.app import main
from detox.training import loop


def strike_at(moment, blow):
    pattern, count = moment.split("#")
    seen = []

    def passing(name):
        if re.search(f"{pattern}$", name):
            seen.append(name)
        if len(seen) == int(count) and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            seen.append(None)
            if blow == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
            elif blow == "launcher":  # which passes it on, in the middle of a long step
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(60)
            else:
                os.kill(os.getpid(), signal.Signals[blow])

    replace, accumulate = Path.replace, loop.accumulate
    Path.replace = lambda scratch, path: passing(str(path)) or replace(scratch, path)
    loop.accumulate = lambda *arguments: passing("step") or accumulate(*arguments)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    strike_at(*sys.argv[1:3])
    main(sys.argv[3:])
