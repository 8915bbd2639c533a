"""The script for `accelerate launch`. It takes the arguments of `detox-lm run`, and does the same job."""

from detox.cli.app import launched

if __name__ == "__main__":
    launched("run")
