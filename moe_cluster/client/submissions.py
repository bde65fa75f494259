"""Sees the blocking client's streamed requests through: their deadlines, and their retries on a new stream."""

import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from moe_cluster.client.calling import TICK_SECONDS, Outgoing
from moe_cluster.client.servers import CLOSED, Servers
from moe_cluster.client.streams import ThreadStream
from moe_cluster.errors import CancelledError, Error, UnavailableError
from moe_cluster.wire.frames import Frame


@dataclass(eq=False)
class _Submission:
    request: Outgoing
    reply: Future[Frame] = field(default_factory=Future)
    sent: Future[Frame] | None = None  # the latest try
    retry_at: float | None = None

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.reply.set_exception(error)


class Submissions:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._open: set[_Submission] = set()
        self._lock = threading.Lock()
        self._keeping_time = False

    def send(self, request: Outgoing) -> Future[Frame]:
        submission = _Submission(request)
        with self._lock:
            self._open.add(submission)
            if not self._keeping_time:
                self._keeping_time = True
                threading.Thread(target=self._keep_time, name="moe-cluster-deadlines", daemon=True).start()
        submission.reply.add_done_callback(lambda _: self._finish(submission))
        self._try(submission)
        return submission.reply

    def close(self) -> None:
        """Once it returns, no stream is being opened."""
        with self._lock:
            self._servers.mark_closed()
        for submission in self._open.copy():
            submission.fail(CancelledError(CLOSED))

    def _try(self, submission: _Submission) -> None:
        try:
            with self._lock:
                server = self._servers.pick()
                if server.stream is None or server.stream.retired:
                    server.stream = ThreadStream(server)
                stream = server.stream
            sent = submission.sent = stream.send(submission.request)
        except Error as error:
            return submission.fail(error)
        sent.add_done_callback(lambda _: self._tried(submission, sent))
        if submission.reply.done():
            sent.cancel()

    def _tried(self, submission: _Submission, sent: Future[Frame]) -> None:
        submission.sent = None
        if sent.cancelled():
            return
        try:
            if isinstance(error := sent.exception(), UnavailableError):
                submission.retry_at = time.monotonic() + submission.request.attempts.pause_after(error)
            else:
                with suppress(InvalidStateError):
                    submission.reply.set_result(sent.result())
        except Error as error:
            submission.fail(error)

    def _finish(self, submission: _Submission) -> None:
        self._open.discard(submission)
        submission.request.forget()
        if sent := submission.sent:
            sent.cancel()

    def _keep_time(self) -> None:
        """The server keeps the deadlines too, but not while it is frozen or out of reach."""
        while True:
            time.sleep(TICK_SECONDS)
            with self._lock:
                if not (submissions := self._open.copy()):
                    self._keeping_time = False
                    return
            for submission in submissions:
                if submission.request.attempts.expired:
                    submission.fail(submission.request.attempts.error())
                elif submission.retry_at is not None and submission.retry_at <= time.monotonic():
                    submission.retry_at = None
                    self._try(submission)
