"""The control plane, and the only code that uses Ray: hosts, their gang, its supervisor and the step channel."""
