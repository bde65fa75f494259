"""The `moe-cluster` command: the only code that reads flags, files of settings and the environment."""
