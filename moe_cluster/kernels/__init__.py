"""A device's local work: `contract.py` says what it is, and each kernel does it for one kind of hardware."""
