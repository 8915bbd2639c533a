"""The `accelerate launch` entry. It takes the arguments of `detox-lm eval`, and is the same job."""

import sys

from detox.cli.app import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
