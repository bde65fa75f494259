"""The `moe-cluster` command. It turns flags into typed settings, calls the other packages, and prints."""
