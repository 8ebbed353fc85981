"""The one loop that submits requests and waits for them."""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from workbench.engine.request import Completion, Request


class PendingRequest(Future[Completion]):
    """A request's future. It is made before the request is submitted, so no interrupt can lose it."""

    def __init__(self, request: Request, owner: Any = None, memory: Mapping[int, int] | None = None) -> None:
        super().__init__()
        self.request = request
        self.owner = owner  # whatever the caller needs once it has finished
        self.memory = memory or {}  # bytes by the id of an object, so that what requests share counts once


# Whether a request may join those in flight.
HasRoom = Callable[[PendingRequest, Collection[PendingRequest]], bool]


def as_finished(
    submit: Callable[[list[PendingRequest]], object],
    source: Iterable[Future[Any]],
    has_room: HasRoom | None = None,
    stop: Future[None] | None = None,
) -> Generator[Any, None, None]:
    """Submit the source's requests while there is room, and yield each when it has finished or failed.

    Any other future in the source is also yielded when done, and the source is read no further until then.
    Closing the generator cancels what is in flight. Another thread does that by finishing `stop`.
    """
    upcoming, stop = iter(source), stop or Future()
    running: set[PendingRequest] = set()
    done: SimpleQueue[Future[Any]] = SimpleQueue()
    stop.add_done_callback(done.put)

    def take() -> Future[Any] | None:
        if future := next(upcoming, None):
            future.add_done_callback(done.put)
        return future

    try:
        head = take()
        while head or running:
            admitted = []
            while isinstance(head, PendingRequest) and (has_room is None or has_room(head, running)):
                running.add(head)
                admitted.append(head)
                head = take()
            if admitted:
                submit(admitted)  # together, so that one step can prefill a picture for all that share it
            for _ in range(max(1, done.qsize())):
                if (future := done.get()) is stop:
                    return
                running.discard(future)
                yield future
                head = take() if future is head else head
                del future  # its captures must be freed before the next request makes its own
    finally:
        for request in running:
            request.cancel()
