"""What runs on each host. `engine` is its loop, and `server` gives that its ports."""
