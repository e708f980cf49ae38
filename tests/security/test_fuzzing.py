"""The fuzzer has the token and knows the job, so that its requests get as far as any can."""

import socket
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from random import Random

import grpc
import numpy as np
import psutil

from shoal.checkpoint.fits import final_checkpoint
from shoal.checkpoint.manifest import read_manifest
from shoal.cluster.net import rpc
from shoal.cluster.net.access import PROOF, proof_for
from shoal.data.plan import Plan
from shoal.lane import frames
from shoal.lane.headers import Exchange, Push, Reply, RowsHeader, decode_reply, encode
from shoal.lane.payload import EXACT, Spans
from shoal.proto import master_pb2
from shoal.proto import pserver_pb2 as pb
from shoal.tensors.blocks import Layout, lazy_memory, raw
from shoal.update_rules.registry import pack_options
from tests.support.unix_lane import ring

STEP, PATIENCE = 5, 60
LANES = ("grpc", "tcp", "shared memory")
EXTREMES = [-(2**31), -1, 2**31 - 1]


def send_last(connection, data):
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)


def rest_of(connection):
    """All that comes until the shard closes it."""
    with connection, connection.makefile("rb") as file, suppress(ConnectionError):
        return file.read()
    return b""


class Fuzzer:
    def __init__(self, job, seed):
        view, self._random = job.view(), Random(seed)
        manifest = read_manifest(final_checkpoint(view.job))
        self._spec, self._plan = manifest.spec, Plan(manifest.spec, manifest.plan)
        self._layout = Layout(self._spec.tensors)
        self._stock = [tensor.name for tensor in self._spec.tensors].index("stock.weight")
        self._members = {"Master": view.master, "Shard": view.job.shards[0]}
        self._channels = {name: rpc.open_channel(m.address) for name, m in self._members.items()}
        token = job.environment["SHOAL_TOKEN"]
        self._proofs = {name: proof_for(token, member) for name, member in self._members.items()}
        self._fence = pb.Fence(
            shard=view.job.shards[0].id, generation=1, proof=self._proofs["Shard"]
        )
        self.refusals = Counter()

    def offer(self):
        answer = self._call("Shard", "Doorbell", self._fence.SerializeToString())
        return pb.DoorbellReply.FromString(answer)

    def dial(self, data):
        connection = socket.create_connection(("127.0.0.1", self.offer().port), PATIENCE)
        with suppress(ConnectionError):
            connection.sendall(data)
        return connection

    def opening(self, key, fence=None):
        return key + frames.frame((fence or self._fence).SerializeToString())

    def close(self):
        for channel in self._channels.values():
            channel.close()

    def weights(self):
        """All the dense ones, and some rows of each table."""
        asked = frames.frame(encode(Exchange(term=1)))
        for number in range(len(self._spec.tables)):
            lookup = Exchange(rows=[RowsHeader(table=True, number=number, count=100, width=0)])
            asked += frames.frame(encode(lookup)) + np.arange(100).tobytes()
        reader = frames.ChunkReader(self._stream(self._fence.SerializeToString(), asked))
        reader.header()
        memory = lazy_memory(self._layout.size)
        spans = Spans(memory, self._layout, self._layout.pieces(1)[0])
        spans.unpack(decode_reply(reader.header()).changed, EXACT, reader.fill)
        found = [bytes(memory)]
        for table in self._spec.tables:
            reader.header()
            reader.fill([rows := memoryview(bytearray(400 * table.dim))])
            found.append(bytes(rows))
        return found

    def sound(self, lane, step):
        """The refusal of a push with no flaw. If there is none, it may have changed the weights."""
        request, body = self._request(step)
        return self._send(lane, self._fence, frames.frame(encode(request)) + body)

    def flawed(self, lane):
        random, fence = self._random, pb.Fence.FromString(self._fence.SerializeToString())
        request, body = self._request(STEP)
        push, rows, flaw = request.push, request.rows[0], random.randrange(18)
        if flaw == 0:
            push.present = bytes(random.choice([0, 1, len(push.present) + 1, 10**5]))
        elif flaw == 1:
            push.records = random.choice([*EXTREMES, 17])
        elif flaw == 2:
            options = pack_options(self._spec.groups)
            push.options = random.choice([options[:-8], options * 2, b"\xff" * len(options)])
        elif flaw == 3:
            rows.number = random.choice([len(self._spec.tables), 2**32 - 1])
        elif flaw == 4:
            rows.width = random.choice([0, 2, 2**20, 2**32 - 1])
        elif flaw == 5:
            rows.count = random.choice([3, 2**20, 2**32 - 1])
        elif flaw == 6:
            body = np.full(2, random.getrandbits(63)).tobytes() + body[16:]
        elif flaw == 7:
            ids = random.choice([[-1, 0], [0, 4000], [1, 1], [2, 1], [-(2**63), 2**63 - 1]])
            request.rows.append(RowsHeader(False, self._stock, count=2, width=9))
            body += np.array(ids).tobytes() + raw(np.ones((2, 9), np.float32))
        elif flaw == 8:
            request.rows.append(rows)
            body *= 2
        elif flaw == 9:
            setattr(push, random.choice(["epoch", "task", "index"]), 2**31 - 1)
        elif flaw == 10:
            setattr(request, random.choice(["term", "barrier"]), random.choice(EXTREMES))
        elif flaw == 11:
            setattr(fence, *random.choice([("generation", 2), ("shard", "another")]))
        elif flaw == 12:
            request.step = 2**62
        elif flaw == 16:
            setattr(rows, random.choice(["number", "count", "width"]), random.choice([-1, 2**63]))
        elif flaw == 17:
            wrong = [("skips", [b"\xff"]), ("skips", [1]), ("metrics", {1: 1.0}), ("task", "0")]
            setattr(push, *random.choice([*wrong, ("metrics", {"a": "b"}), ("present", None)]))
        data = frames.frame(encode(request)) + body
        if flaw == 13:
            data = data[: random.randrange(len(data))]
        elif flaw == 14:
            data = random.randbytes(random.randrange(200))
        elif flaw == 15:
            data = frames.frame(random.randbytes(random.randrange(200)))
        refusal = self._send(lane, fence, data)
        self.refusals[lane, flaw] += 1
        return refusal

    def call(self):
        random, service = self._random, self._random.choice(["Master", "Shard"])
        module = master_pb2 if service == "Master" else pb
        method = random.choice(list(module.DESCRIPTOR.services_by_name[service].methods)).name
        request = random.randbytes(random.randrange(30))
        if method == "Load":
            fence = pb.Fence(shard=self._fence.shard, generation=99, term=99)
            request = pb.LoadRequest(fence=fence, slots=random.choice(EXTREMES)).SerializeToString()
        with suppress(grpc.RpcError):
            self._call(service, method, request, timeout=0.05)

    def _request(self, step):
        batch = self._plan.batches_of(step)[-1]
        push = Push(**batch._asdict(), records=16, present=bytes(len(self._spec.tensors)))
        rows = RowsHeader(table=True, number=0, count=2, width=1)
        body = np.array([-7, 1]).tobytes() + np.ones(2, np.float32).tobytes()
        return Exchange(term=1, step=step, push=push, rows=[rows]), body

    def _send(self, lane, fence, data):
        try:
            if lane == "grpc":
                return self._refusal(
                    frames.ChunkReader(self._stream(fence.SerializeToString(), data))
                )
            return (self._connect if lane == "tcp" else self._ring)(fence, data)
        except (EOFError, OSError, grpc.RpcError):
            return "the lane closed"

    @staticmethod
    def _refusal(reader, send=lambda: None):
        if refusal := decode_reply(reader.header()).refusal:
            return refusal
        send()
        return decode_reply(reader.header()).refusal

    def _stream(self, fence, data):
        call = self._channels["Shard"].stream_stream(f"/{frames.LANE_SERVICE}/{frames.LANE_METHOD}")
        return call(iter([frames.frame(fence), data]), metadata=[(PROOF, self._proofs["Shard"])])

    def _ring(self, fence, data):
        with ring(self.offer().socket, fence, 2 * self._layout.size) as (requests, replies):
            return self._refusal(replies, partial(send_last, requests, data))

    def _connect(self, fence, data):
        with self.dial(self.opening(self.offer().key, fence)) as connection:
            return self._refusal(
                frames.SocketReader(connection), partial(send_last, connection, data)
            )

    def _call(self, service, method, request, timeout=30):
        call = self._channels[service].unary_unary(f"/shoal.{service}/{method}")
        return call(request, metadata=[(PROOF, self._proofs[service])], timeout=timeout)


def test_flawed_requests_on_every_lane_change_nothing(new_job, calm):
    job = new_job(sync=4, tables=True, gates=[STEP, 15])
    master, (shard,), _ = job.start(1, 1)
    job.wait_gate(STEP)
    with closing(Fuzzer(job, seed=0)) as fuzzer:
        before = fuzzer.weights()
        for lane in LANES:
            assert fuzzer.sound(lane, STEP - 1) == ""  # it is known already, so only acknowledged
            assert all(fuzzer.flawed(lane) for _ in range(150))
        assert len(fuzzer.refusals) == 3 * 18
        for _ in range(50):
            fuzzer.call()
        assert fuzzer.weights() == before

        job.open_gate(STEP)
        while not list(job.folder.glob("at-15.*")):
            assert master.running and shard.running
            for lane in LANES:
                fuzzer.flawed(lane)
        assert fuzzer.weights() != before
    job.open_gate(15)
    assert job.finish() == calm(4, tables=True)
    assert job.status()["generation"] == 1
    assert "Traceback" not in job.logs()


def test_the_tcp_port_closes_on_all_but_a_fresh_key_and_a_request(new_job, calm):
    job, random = new_job(sync=4, tables=True, gates=[STEP]), Random(0)
    _, (shard,), _ = job.start(1, 1, "--transport", "tcp")
    job.wait_gate(STEP)
    opened, process = frames.frame(encode(Reply())), psutil.Process(shard.pid)
    with closing(Fuzzer(job, seed=0)) as fuzzer:
        memory, threads = process.memory_info().rss, process.num_threads()
        silent = [fuzzer.dial(random.randbytes(random.randrange(32))) for _ in range(400)]
        assert process.num_threads() < threads + 200

        opening = fuzzer.opening(fuzzer.offer().key)
        assert rest_of(fuzzer.dial(opening + b"\xff" * 4)) == opened  # a header past the limit
        assert rest_of(fuzzer.dial(opening)) == b"", "a key was good twice"
        assert rest_of(fuzzer.dial(fuzzer.opening(bytes(32)))) == b""
        for _ in range(200):
            assert rest_of(fuzzer.dial(random.randbytes(random.randrange(32, 100_000)))) == b""
            junk = frames.frame(random.randbytes(random.randrange(1, 100)))
            send_last(cut := fuzzer.dial(fuzzer.offer().key), junk[: random.randrange(120)])
            assert rest_of(cut) != opened
        assert not any(map(rest_of, silent))
        assert process.memory_info().rss < memory + (50 << 20)
    job.open_gate(STEP)
    assert job.finish() == calm(4, tables=True)
    assert job.status()["generation"] == 1 and "Traceback" not in job.logs()


def test_a_peer_that_stops_reading_holds_up_nobody(new_job, calm):
    job = new_job(sync=4, tables=True, gates=[STEP])
    job.start(1, 1, "--transport", "tcp")
    job.wait_gate(STEP)
    ids = np.arange(4_000_000)  # whose rows no socket's buffer holds
    lookup = Exchange(rows=[RowsHeader(table=True, number=1, count=ids.size, width=0)])
    with (
        closing(Fuzzer(job, seed=0)) as fuzzer,
        fuzzer.dial(fuzzer.opening(fuzzer.offer().key)) as deaf,
    ):
        (reader := frames.SocketReader(deaf)).header()
        frames.send(deaf, encode(lookup), [raw(ids)])
        assert not decode_reply(reader.header()).refusal
        job.open_gate(STEP)
        assert job.finish() == calm(4, tables=True)
