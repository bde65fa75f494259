"""What the way of a row through a host costs. `MEASURED` is the one place where the planner learns that."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostPath:
    """Processor time, in seconds. One process serves a host's sockets, so its costs add up."""

    request_seconds: float  # a host's, to read, check, queue and answer a request of one token
    step_seconds: float  # a host's, to start a step and collect it
    bytes_per_second: float  # of rows in large requests that one host takes in, while it sends as many back
    fp8_value_seconds: float  # a host's, to unpack one FP8 value and pack one of the answer
    sequencer_seconds: float  # the busiest process's, to sequence a step
    sequencer_host_seconds: float  # and for each host
    front_end_seconds: float  # the front-end's, to hand its own clients' rows to a step
    front_end_host_seconds: float  # and for each host


# By `benchmarks.service.overhead` and `benchmarks.service.hosts`, on the two cores of docs/performance.md.
MEASURED = HostPath(
    request_seconds=145e-6,  # A small call takes the sum of these two, the client's part included.
    step_seconds=145e-6,
    bytes_per_second=1123e6,
    fp8_value_seconds=13e-9,  # the time of `wire.fp8`'s two functions, on 256 rows of 7,168, on a 2.0 GHz Xeon
    sequencer_seconds=350e-6,
    sequencer_host_seconds=13e-6,
    front_end_seconds=68e-6,  # These two are for sending every host its rows, and reading its answer.
    front_end_host_seconds=35e-6,
)
