"""Holds today's code to the released manual, the released schema, and the files that users have stored.

`record.py` writes files/surface.json. The other files are never written again: each is version 1 of its format.
Commit c0447bd wrote the placement and the tuning cache, and read config.yaml as config.json. Commit a848968 wrote the
exports. All are for the model of `trees.write_model`.
"""
