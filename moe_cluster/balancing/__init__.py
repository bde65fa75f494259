"""Keeps the devices evenly loaded: counts each expert's load, plans placements, and moves experts. It needs no JAX.

Every step returns its pairs per slot, and the routes of 64 of its tokens. A plan starts from the current placement.
Free slots go to the experts with the busiest copies, never two on a device. Then experts swap devices while that lowers
one cost: the squares of the devices' loads, plus a price for each move and for copies that crowd one device, less a
reward for experts that fire together.
"""
