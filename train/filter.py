"""The `accelerate launch` entry. It takes the arguments of `detox-lm filter`, and is the same job."""

from detox.cli.app import launched

if __name__ == "__main__":
    launched("filter")
