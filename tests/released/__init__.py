"""Holds today's code to the released commit. `python -m tests.released.record` wrote everything in files/."""
