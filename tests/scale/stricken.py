"""`detox-lm`, which meets a real signal or a full disk at a chosen moment: stricken.py MOMENT BLOW ARGUMENT...

MOMENT is `PATTERN#N`: just before the Nth time that a file or folder whose path matches is moved into place, or that a
result is stored in it. `step#N` is in the middle of that step. Only the last process is struck.
"""

import itertools
import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

from detox.cli.app import main
from detox.runtime import cache
from detox.training import loop


def deal(blow):
    if blow == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
    elif blow == "launcher":  # which passes it on, in the middle of a long step
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)
    else:
        os.kill(os.getpid(), signal.Signals[blow])


def strike_at(moment, blow):
    pattern, count = moment.split("#")
    matches = itertools.count(1)
    is_last_process = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1

    def watch(owner, function_name, moment_name):
        function = getattr(owner, function_name)

        def watched(*arguments):
            if re.search(f"{pattern}$", moment_name(*arguments)) and next(matches) == int(count):
                deal(blow)
            return function(*arguments)

        setattr(owner, function_name, watched)

    if is_last_process:
        watch(Path, "replace", lambda scratch, path: str(path))
        watch(cache, "_write_result", lambda path, *_: str(path))
        watch(loop, "accumulate", lambda *_: "step")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    strike_at(*sys.argv[1:3])
    main(sys.argv[3:])
