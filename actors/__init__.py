"""The control plane, and the only code that uses Ray: host actors, their gang, its supervisor and the cluster."""
