"""The script for `accelerate launch`. It takes the arguments of `detox-lm run`, and does the same job."""

from detox.cli.app import run_launched_command

if __name__ == "__main__":
    run_launched_command("run")
