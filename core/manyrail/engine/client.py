"""The front of an engine that runs in another process. Imports no torch."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from manyrail.engine import wire
from manyrail.engine.assets import load_assets, open_model
from manyrail.engine.generation import Generation, Progress
from manyrail.engine.intake import Intake
from manyrail.engine.process import EngineProcess
from manyrail.engine.settings import EngineSettings
from manyrail.sdk.errors import EngineError, ManyrailError
from manyrail.sdk.scheduling import RequestUpdate, SchedulerStats


class Stream:
    """Some generations that run together. Iterating yields whenever they have grown.

    Nothing is queued for a slow reader: it finds the outputs further along when it next looks.
    """

    def __init__(self, generations: Sequence[Generation]) -> None:
        self.generations = generations
        self.changed = asyncio.Event()
        self.error: EngineError | None = None

    async def __aiter__(self) -> AsyncIterator[None]:
        finished = False
        while not finished:
            await self.changed.wait()
            self.changed.clear()
            finished = all(generation.output.finished for generation in self.generations)
            if self.error is not None and not finished:
                raise self.error
            yield

    async def finish(self) -> None:
        async for _ in self:
            pass


class EngineClient:
    """Blocks until the model is loaded. From then on it is used from one event loop at a time."""

    def __init__(self, settings: EngineSettings, process: EngineProcess | None = None) -> None:
        self._process = process or EngineProcess()
        try:
            source = open_model(settings)
            self._process.load(settings, source)
            self.assets = load_assets(settings, source)
            while not isinstance(ready := self._process.receive(), wire.Ready):
                pass
            self.intake = Intake(settings, self.assets, ready.info.max_model_len)
        except BaseException:
            self._process.close()
            raise
        self.settings, self.info, self.stats = settings, ready.info, SchedulerStats()
        self.error: EngineError | None = None
        """Why the engine takes no more requests."""
        self.on_progress: Callable[[Progress], None] = lambda _: None
        self._last_heard = time.monotonic()
        self._owners: dict[int, tuple[Generation, Stream]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._listener = threading.Thread(target=self._listen, name="manyrail-engine", daemon=True)
        self._listener.start()

    @property
    def seconds_silent(self) -> float:
        """Since the engine last reported a step, or said that it was idle."""
        return time.monotonic() - self._last_heard

    @contextlib.contextmanager
    def running(self, generations: Sequence[Generation], streamed: bool) -> Iterator[Stream]:
        """Submits what `Intake.accept_all` gave, and aborts what is unfinished on leaving."""
        self._loop, stream = asyncio.get_running_loop(), Stream(generations)
        try:
            for generation in generations:
                request_ids = [request.request_id for request in generation.requests]
                self._owners |= dict.fromkeys(request_ids, (generation, stream))
            followed = streamed or bool(generations[0].params.stop)  # the front finds stop strings
            self.send(wire.Submit.of([generation.requests for generation in generations], followed))
            yield stream
        finally:
            self.abort(stream)

    def abort(self, stream: Stream) -> None:
        aborted = [
            RequestUpdate(request.request_id, finish_reason="abort")
            for generation in stream.generations
            for request in generation.requests
            if request.request_id in self._owners
        ]
        self._deliver(aborted)

    def send(self, command: wire.Command) -> None:
        if self.error is not None:
            raise EngineError(str(self.error))
        self._process.send(command)

    def fail(self, reason: str) -> None:
        """Gives every waiter an error, and refuses whoever comes later. The first reason stands."""
        self.error = self.error or EngineError(reason)
        self._call_on_loop(self._wake_with_error)

    def close(self) -> None:
        self.fail("the engine has been closed")
        self._process.stop()
        self._listener.join()
        self._process.close()

    def _listen(self) -> None:
        try:
            while True:
                if isinstance(report := self._process.receive(), wire.Report):
                    self._last_heard, self.stats = time.monotonic(), report.stats
                    if report.updates:
                        self._call_on_loop(self._deliver, report.updates)
        except Exception as error:  # whatever it is, waiters must hear of it
            self.fail(str(error) if isinstance(error, ManyrailError) else repr(error))

    def _call_on_loop(self, function: Callable[..., None], *args: object) -> None:
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # a closed loop has nobody waiting on it
                self._loop.call_soon_threadsafe(function, *args)

    def _deliver(self, updates: list[RequestUpdate]) -> None:
        cut_short = []
        for update in updates:
            if update.request_id not in self._owners:  # computed past a stop string or an abort
                continue
            generation, stream = self._owners[update.request_id]
            progress = generation.apply(update)
            self.on_progress(progress)
            stream.changed.set()
            if progress.sample.finished():
                del self._owners[update.request_id]
                if update.finish_reason in (None, "abort"):  # the scheduler does not know
                    cut_short.append(update.request_id)
        if cut_short and self.error is None:
            self._process.send(wire.Abort(cut_short))

    def _wake_with_error(self) -> None:
        for _, stream in self._owners.values():
            stream.error = self.error
            stream.changed.set()
