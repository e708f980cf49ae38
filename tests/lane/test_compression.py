from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.numpy import load

import shoal
from shoal.lane import frames
from shoal.lane.payload import Codec
from tests.support.etcd import free_port
from tests.support.links import Relay
from tests.support.small import adding, numbers


def carried(values, compression):
    codec, out = Codec(compression), np.empty_like(values)
    chunks = list(frames.chunks(b"", codec.pack([values.view(np.uint8).data])))
    assert sum(map(len, chunks)) == 4 + 2 * values.size
    reader = frames.ChunkReader(iter(chunks))
    reader.header()
    codec.unpack(reader.fill, [out.view(np.uint8).data])
    return out


@pytest.mark.parametrize(("compression", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_values_are_rounded_as_torch_does_but_never_to_infinity(compression, dtype):
    # Every sign, exponent and kept digit, with the rest at and around a tie.
    tops = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([tops, tops + 1, tops + 0xFFF]).view(np.float32)
    given, most = torch.from_numpy(values), torch.finfo(dtype).max
    expected = torch.where(given.isfinite(), given.clamp(-most, most), given).to(dtype).float()
    np.testing.assert_array_equal(carried(values, compression), expected.numpy())


def test_an_unknown_compression_is_refused():
    with pytest.raises(shoal.ShoalError, match="compression must be 'bf16', 'fp16' or None"):
        adding(compression="int8")


def test_half_the_bytes_travel_and_the_shards_keep_float32(new_job):
    sizes, models = {}, {}
    for compression in (None, "fp16"):
        job, port = new_job(sync=4, steps=8, compression=compression), free_port()
        with closing(Relay(port)) as relay:
            job.master(1, "--transport", "grpc")
            job.pserver("--listen", f"127.0.0.1:{port}", "--advertise", relay.address)
            job.trainer()
            models[compression] = load(job.finish())["network.3.weight"]
        sizes[compression] = np.array([len(relay.sent), len(relay.returned)])
    assert (sizes["fp16"] < 0.52 * sizes[None]).all()
    assert 0 < np.median(np.abs(models["fp16"] - models[None])) < 1e-3
    assert (models["fp16"].astype(np.float16) != models["fp16"]).mean() > 0.9


def test_a_sync_job_has_the_same_bits_on_any_cluster(new_job):
    ends = []
    for pservers, trainers, transport in ((1, 1, "grpc"), (2, 2, "auto")):
        job = new_job(sync=4, tables=True, hooks=True, compression="bf16", gates=[0])
        job.start(pservers, trainers, "--transport", transport)
        job.start_together(trainers)
        ends.append((job.finish(), job.story()))
    assert ends[0] == ends[1]


@pytest.mark.usefixtures("forked_roles")
@pytest.mark.parametrize("transport", ["tcp", "grpc"])
def test_hooks_see_exact_weights_and_batches_rounded_ones(monkeypatch, transport):
    monkeypatch.setenv("SHOAL_TRANSPORT", transport)
    seen = []

    class Note(shoal.Callback):
        def on_train_epoch_start(self, model):
            seen.append(model[0].item())

        def on_train_batch_start(self, model):
            seen.append(model[0].item())

    adding(compression="bf16").fit(
        numbers("256\n1\n", batch_size=1), max_epochs=2, callbacks=Note()
    )
    assert seen == [0, 0, 256, 257, 256, 512]
