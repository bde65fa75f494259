"""Connections between processes: framing, tokens and TLS. It does not know what the messages mean."""
