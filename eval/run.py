"""The `accelerate launch` entry. It takes the arguments of `detox-lm eval`, and is the same job."""

from detox.cli.app import run_launched_command

if __name__ == "__main__":
    run_launched_command("eval")
