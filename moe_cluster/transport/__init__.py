"""Connections between processes. It does not know what their frames mean.

`frames` and `handshake` are the protocol, and do no I/O. Three shells give them a socket: `blocking` for a caller that
waits, `asynchronous` for one in an event loop, and `threaded` for the listening end.
"""
