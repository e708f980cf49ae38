"""A store in memory that goes away, loses replies and applies writes late."""

import itertools

from shoal.cluster.store.interface import Entry, Snapshot, StoreError

_TIMEOUT = 1.0


class Server:
    def __init__(self, scheduler, on_write):
        self.scheduler, self._on_write = scheduler, on_write
        self.down_until = 0.0
        self.revision, self.entries, self.watchers = 1, {}, []
        self._leases, self._ids = {}, itertools.count(1)

    def restart(self, seconds):
        """As in etcd, leases get their full time again."""
        self.down_until = self.scheduler.now + seconds
        for lease in self._leases:
            self.renew(lease, seconds)

    def read(self):
        return Snapshot(self.revision, dict(self.entries))

    def write(self, key, value, lease, expect):
        revisions = {other: entry.revision for other, entry in self.entries.items()}
        if any(revisions.get(other, 0) != wanted for other, wanted in expect.items()):
            return None
        if lease and lease not in self._leases:
            return None
        self._on_write(key, self.entries.get(key), value)
        self._changed()
        self.entries[key] = Entry(value, self.revision, lease)
        return self.revision

    def grant(self, ttl):
        lease = next(self._ids)
        self._leases[lease] = (ttl, 0.0)
        self.renew(lease)
        return lease

    def renew(self, lease, extra=0.0):
        if lease not in self._leases:
            return False
        ttl = self._leases[lease][0]
        state = self._leases[lease] = (ttl, self.scheduler.now + extra)
        self.scheduler.at(
            ttl + extra, lambda: self._leases.get(lease) is state and self.revoke(lease)
        )
        return True

    def revoke(self, lease):
        self._leases.pop(lease, None)
        self.entries = {key: entry for key, entry in self.entries.items() if entry.lease != lease}
        self._changed()

    def _changed(self):
        self.revision += 1
        while self.watchers:
            self.watchers.pop()()


class Client:
    def __init__(self, server, network):
        self._server, self._network, self._scheduler = server, network, server.scheduler
        self.cut_off_until = 0.0

    def read(self):
        return self._call(self._server.read)

    def write(self, key, value, *, lease=0, expect={}):  # noqa: B006
        return self._call(lambda: self._server.write(key, value, lease, expect))

    def grant(self, ttl):
        return self._call(lambda: self._server.grant(ttl))

    def renew(self, lease):
        return self._call(lambda: self._server.renew(lease))

    def revoke(self, lease):
        self._call(lambda: self._server.revoke(lease))

    def wait(self, revision, timeout):
        if self._server.revision == revision:
            wake = self._scheduler.waker()
            self._server.watchers.append(wake)
            self._scheduler.at(timeout, wake)
            self._scheduler.block()

    def close(self):
        pass

    def _call(self, operation):
        scheduler, network, results = self._scheduler, self._network, []
        wake = scheduler.waker()

        def arrive():
            if scheduler.now >= max(self._server.down_until, self.cut_off_until):
                result = operation()
                if not network.suffers("drop"):
                    scheduler.at(network.delay(), lambda: (results.append(result), wake()))

        scheduler.at(network.delay(), arrive)
        scheduler.at(_TIMEOUT, wake)
        scheduler.block()
        if not results:
            raise StoreError("no answer in time")
        return results[0]
