"""Everything that moe-cluster raises. `code` is the gRPC status that an error travels as."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_NO_THREADS = re.compile(r"can't start new thread|pthread_create|thread constructor failed")
_NO_MEMORY = re.compile(
    r"[Oo]ut of memory|OUT_OF_MEMORY|(Cannot|can't) allocate memory|bad_alloc|^RESOURCE_EXHAUSTED: .*llocat"
)


class Error(Exception):
    """The base of every failure."""

    code = "UNKNOWN"


class InvalidArgumentError(Error, ValueError):
    """The request is wrong, and will be wrong again."""

    code = "INVALID_ARGUMENT"


class ResourceExhaustedError(Error):
    """A queue or a size limit is full."""

    code = "RESOURCE_EXHAUSTED"


class UnavailableError(Error):
    """The service cannot be reached, or is starting or stopping. Trying again is safe."""

    code = "UNAVAILABLE"


class UnauthenticatedError(Error):
    """The service wants a token, and was given none or a wrong one."""

    code = "UNAUTHENTICATED"


class PermissionDeniedError(Error):
    """The call needs the admin token."""

    code = "PERMISSION_DENIED"


class DeadlineExceededError(Error, TimeoutError):
    """The caller's time ran out."""

    code = "DEADLINE_EXCEEDED"


class CancelledError(Error):
    """The call was cancelled, or its client was closed."""

    code = "CANCELLED"


class InternalError(Error):
    """A fault in the service itself."""

    code = "INTERNAL"


class WeightsChangedError(Error):
    """The request was pinned to other weights than those that are served now, or its pass began with others."""

    code = "FAILED_PRECONDITION"

    @classmethod
    def of(cls, layer: int, pinned: str, served: str) -> "WeightsChangedError":
        found = f"layer {layer} is served with weights {served or 'that have no digest'}, not the pinned {pinned!r}"
        return cls(f"{found}; to accept them, call the client's pin(). An engine needs its own half of them too")


class ConfigError(Error, ValueError):
    """Settings that cannot be honoured: a mesh, a backend, a flag."""

    code = "FAILED_PRECONDITION"


class CheckpointError(Error):
    """A model's files cannot be found, read or understood."""

    code = "FAILED_PRECONDITION"


class ClusterError(Error):
    """Hosts could not be reserved or started."""

    code = "FAILED_PRECONDITION"


class GradientError(Error, NotImplementedError):
    """A gradient was asked for through the experts."""

    code = "UNIMPLEMENTED"

    def __init__(self, message: str = "") -> None:
        remedy = "train with the model's own experts, or apply detach() or jax.lax.stop_gradient to their inputs"
        super().__init__(message or f"moe-cluster is for inference, and computes no gradient through experts; {remedy}")


KINDS: tuple[type[Error], ...] = (Error, *Error.__subclasses__())


@contextmanager
def own_errors() -> Iterator[None]:
    """JAX turns what a compiled program's call raises into a `JaxRuntimeError`. This turns it back."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # A program that has run before may give a ValueError.
        kinds = {kind.__name__: kind for kind in KINDS}
        found = re.findall(rf"^(?:moe_cluster\.errors\.)?({'|'.join(kinds)}): (.*)", str(error), re.MULTILINE)
        if isinstance(error, Error) or not found:
            raise
        name, message = found[-1]
        raise kinds[name](message) from error


def one_line(error: object) -> str:
    """Another library's message, fit to stand inside ours."""
    text, lacking = " ".join(str(error).split()) or type(error).__name__, exhausted_resource(error)
    return f"out of {lacking} ({text})" if lacking and f"out of {lacking}" not in text else text


def exhausted_resource(error: object) -> str | None:
    """What has run out, if that is what `error` means. Python, XLA, torch and the C++ library each have their words."""
    if not isinstance(error, Exception) or isinstance(error, Error):
        return None
    if _NO_THREADS.search(str(error)):
        return "threads"
    return "memory" if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)) else None


@contextmanager
def naming_exhaustion() -> Iterator[None]:
    """Running out of memory or threads is no fault of the program, and needs no traceback."""
    try:
        yield
    except Exception as error:
        if exhausted_resource(error):
            raise ResourceExhaustedError(one_line(error)) from error
        raise


def error_for(code: str, message: str) -> Error:
    """The exception for a gRPC status, given by name."""
    for kind in (
        InvalidArgumentError,
        ResourceExhaustedError,
        UnavailableError,
        UnauthenticatedError,
        PermissionDeniedError,
        DeadlineExceededError,
        CancelledError,
        InternalError,
    ):
        if kind.code == code:
            return kind(message)
    error = Error(f"{code}: {message}")
    error.code = code
    return error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a missing optional dependency into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"install moe-cluster with its `{extra}` extra, as in `pip install '.[{extra}]'`"
        raise ConfigError(f"{error.name} is not installed; {remedy}") from error


def require_private_names(owner: object, *names: str, library: str) -> None:
    """Call it before patching a library. A patch whose target has been renamed would silently do nothing."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        where = getattr(owner, "__name__", type(owner).__name__)
        raise ConfigError(f"{where} has no {missing[0]}, which moe-cluster relies on; install {library}")
