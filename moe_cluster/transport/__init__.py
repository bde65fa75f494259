"""Connections between processes: frames, tickets, tokens and TLS. It does not know what the frames mean."""
