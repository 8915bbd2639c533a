"""One file for each command: parse, call a job, print.

Every command's file is loaded at start-up. So each imports its job inside the command, or reaches it through `detox`,
which imports a name on first use. That keeps `--help` and `--dry-run` from loading torch.
"""
