"""Stand-ins for gRPC channels that delay, drop and repeat messages."""

from types import SimpleNamespace

import grpc
from greenlet import getcurrent

from tests.simulation.scheduler import Queue


class Failure(grpc.RpcError):
    def __init__(self, code=grpc.StatusCode.UNAVAILABLE, details="connection lost"):
        self.code, self.details = lambda: code, lambda: details


def _abort(code, details):
    raise Failure(code, details)


class Network:
    def __init__(self, scheduler, fired):
        self.scheduler, self.random, self._fired = scheduler, scheduler.random, fired
        self.servers = {}  # address: (process, service, lane handler)
        self.trouble = 0.0  # the chance of each kind, for each message

    def suffers(self, kind):
        happens = self.random.random() < self.trouble
        self._fired[kind] += happens
        return happens

    def delay(self):
        return self.random.random() * (6.0 if self.suffers("delay") else 0.005)

    def open_channel(self, address, *_):
        return Channel(self, address)


class Channel:
    def __init__(self, network, address):
        self._network, self._address, self._streams = network, address, []

    def unary_unary(self, path, **_):
        def future(request, timeout, metadata):
            return Call(self._network, self._address, path.rpartition("/")[2], request, timeout)

        return SimpleNamespace(future=future)

    def stream_stream(self, _):
        def start(requests, metadata):
            self._streams.append(Stream(self._network, self._address, requests))
            return self._streams[-1].replies

        return start

    def close(self):
        for stream in self._streams:
            stream.cut()


def _copy(message):
    return type(message).FromString(message.SerializeToString())


class Call:
    def __init__(self, network, address, method, request, timeout):
        self._scheduler, self._caller = network.scheduler, getcurrent().process
        self._outcome, self._callbacks = None, []
        process, service, _ = network.servers[address]
        request = _copy(request)

        def serve():
            try:
                outcome = _copy(getattr(service, method)(request, SimpleNamespace(abort=_abort)))
            except Failure as failure:
                outcome = failure
            if not network.suffers("drop"):
                self._scheduler.at(network.delay(), lambda: self._end(outcome))

        # A lost message shows as a dead connection, once pings have gone unanswered.
        self._scheduler.at(min(timeout, 30), lambda: self._end(Failure()))
        if not process.alive:
            self._scheduler.at(network.delay(), lambda: self._end(Failure()))
        elif not network.suffers("drop"):
            for _ in range(1 + network.suffers("repeat")):
                self._scheduler.spawn(process, serve, network.delay())

    def _end(self, outcome):
        if self._outcome is None:
            self._outcome = outcome
            for callback in self._callbacks:
                self._scheduler.spawn(self._caller, lambda callback=callback: callback(self))

    def add_done_callback(self, callback):
        self._callbacks.append(callback)

    def done(self):
        return self._outcome is not None

    def result(self):
        if isinstance(self._outcome, Failure):
            raise self._outcome
        return self._outcome

    def exception(self):
        return self._outcome if isinstance(self._outcome, Failure) else None

    def cancelled(self):
        return self._outcome is None

    def cancel(self):
        self._callbacks.clear()


class Stream:
    """In order, as TCP is. What was sent before a break may still arrive."""

    def __init__(self, network, address, requests):
        self._network, scheduler = network, network.scheduler
        self._up, self._down = Queue(scheduler), Queue(scheduler)
        self._arrival = {self._up: 0.0, self._down: 0.0}
        self._broken = False
        self.replies = self._drain(self._down)
        client, (server, _, handler) = getcurrent().process, network.servers[address]
        scheduler.spawn(client, lambda: self._pump(requests, self._up))
        scheduler.spawn(
            server, lambda: self._pump(handler(self._drain(self._up), None), self._down)
        )
        client.on_death.append(self.cut)
        server.on_death.append(self.cut)
        if not server.alive:
            self.cut()

    def cut(self):
        if not self._broken:
            self._send(self._up, None)
            self._down.put(None)
            self._broken = True

    def _pump(self, chunks, direction):
        for chunk in chunks:
            if self._network.suffers("drop"):
                self.cut()
            self._send(direction, chunk)
        self._send(direction, None)

    def _send(self, direction, chunk):
        if not self._broken:
            scheduler = self._network.scheduler
            when = max(self._arrival[direction] + 1e-9, scheduler.now + self._network.delay())
            self._arrival[direction] = when
            scheduler.at(when - scheduler.now, lambda: direction.put(chunk))

    @staticmethod
    def _drain(direction):
        yield from iter(direction.get, None)
        raise Failure
