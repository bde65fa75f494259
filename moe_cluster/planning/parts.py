"""Among how many hosts a request is cut. The clients, the relay and the planner go by this one rule."""

_PART_BYTES = 1 << 20  # Each part costs its host a whole request's time under the GIL, so parts are few.


def count_parts(tokens: int, size: int, room: int, gang_hosts: int, all_hosts: int) -> int:
    """`size` is in bytes, and `room` is the most tokens that one host can put in a step."""
    for_links = min(gang_hosts, -(-size // _PART_BYTES))
    for_steps = min(all_hosts, -(-tokens // room))
    return max(1, min(tokens, max(for_links, for_steps)))
