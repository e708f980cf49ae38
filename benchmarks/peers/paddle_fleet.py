"""Peer: PaddlePaddle Fleet's parameter-server mode, with 1 server and 2 trainers.

Default (a_sync=True, train_from_dataset): a batch pulls its table rows (blocking) and queues
its gradients. Background threads sum 13 batches' dense gradients (about 12 sparse) into one
push, and so one Adam step on the server; another thread keeps pulling the dense parameters.
--fresh (a_sync=True, merging off, Executor.run): one push per batch, which is not awaited,
and one blocking pull per batch. (Sync mode, a_sync=False, crashes in this version.)
The table is a hash table that creates rows on first use. The server keeps its own thread pools.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.peers.arrays import make_batches
from benchmarks.peers.loopback import confine, own_command
from benchmarks.support import common
from benchmarks.support.common import BATCH, BATCHES, DIM, FIELDS, ROWS, WIDTHS

NO_MERGING = (
    "-pserver_push_dense_merge_limit=0 -pserver_async_push_dense_interval_ms=1 "
    "-pserver_push_sparse_merge_limit=0 -pserver_async_push_sparse_interval_ms=1 "
    "-max_body_size=314217728 -socket_max_unwritten_bytes=2048000000"  # Fleet's usual limits
)


def model(paddle, workload, x, y):
    nn, functional, h = paddle.static.nn, paddle.nn.functional, x
    if workload == "sparse":
        rows = nn.sparse_embedding(x.reshape([-1, 1]), [ROWS, DIM], param_attr="table")
        rows, h = rows.reshape([-1, FIELDS, DIM]), rows.reshape([-1, FIELDS * DIM])
    for width in WIDTHS[workload][1:-1]:
        h = nn.fc(h, width, activation="relu")
    h = nn.fc(h, WIDTHS[workload][-1])
    if workload != "sparse":
        return (functional.mse_loss if workload == "tiny" else functional.cross_entropy)(h, y)
    fm = (rows.sum(1).square() - rows.square().sum(1)).sum(1, keepdim=True)
    return functional.binary_cross_entropy_with_logits(h + 0.5 * fm, y)


def node(args, folder, rank):
    # Paddle imports a folder of its own as plain `proto`, which the repository's would hide.
    sys.path[:] = [path for path in sys.path if not Path(path, "benchmarks", "peers").is_dir()]
    import paddle
    from paddle.distributed import fleet

    os.chdir(folder)  # Fleet leaves files in the working folder
    paddle.enable_static()
    fleet.init()
    xs, ys = make_batches(args.workload, rank)
    x = paddle.static.data("x", [-1, xs.shape[2]], xs.dtype)
    y = paddle.static.data("y", [-1, 1], ys.dtype)
    loss, strategy = model(paddle, args.workload, x, y), fleet.DistributedStrategy()
    strategy.a_sync = True
    fleet.distributed_optimizer(paddle.optimizer.Adam(1e-3), strategy).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
    exe, program = paddle.static.Executor(paddle.CPUPlace()), paddle.static.default_main_program()
    exe.run(paddle.static.default_startup_program())
    runtime, data = fleet.fleet._runtime_handle, folder / f"data{rank}"
    if args.fresh:  # these flags can be set only through the trainer's description
        description = runtime.ps_desc_builder.build_worker_desc() + f'init_gflags: "{NO_MERGING}"'
        runtime.ps_desc_builder.build_worker_desc = lambda: description
    fleet.init_worker()
    with data.open("w") as file:
        for a, b in zip(np.concatenate(xs), np.concatenate(ys), strict=True):
            print(len(a), *a, 1, *b, file=file)

    def run(passes):  # trains on the 64 batches `passes` times; returns passes per second
        dataset = paddle.distributed.InMemoryDataset()
        dataset.init(batch_size=BATCH[args.workload], thread_num=1, use_var=[x, y])
        dataset.set_filelist([str(data)] * passes)
        if not args.fresh:
            dataset.load_into_memory()
        fleet.barrier_worker()
        start = time.perf_counter()
        if args.fresh:
            for i in np.arange(passes * BATCHES) % BATCHES:
                exe.run(program, feed={"x": xs[i], "y": ys[i]})
                runtime._pull_all_dense(runtime.scopes, runtime._send_ctx, dense_tables)
            runtime._worker.client_flush()
        else:
            exe.train_from_dataset(program, dataset)  # ends by flushing the queued gradients
        fleet.barrier_worker()
        rate = passes / (time.perf_counter() - start)
        print(f"{passes * BATCHES} batches, {passes / rate:.2f} s", flush=True)
        return fleet.util.all_reduce(np.array([rate]), "min")[0]

    dense_tables = program._fleet_opt["dense_table_config"]
    rate = run(1)  # warm-up, which also sizes the measured run (whole passes, at least one)
    rate = run(round(4 * rate)) if rate > 0.25 else rate
    rate = 2 * run(max(1, round(rate * args.seconds))) * BATCHES
    print("loss", *exe.run(program, feed={"x": xs[0], "y": ys[0]}, fetch_list=[loss]), flush=True)
    (folder / f"rate{rank}").write_text(str(rate))
    os._exit(0)


def main():
    parser = common.parser()
    parser.add_argument("--fresh", action="store_true", help="one push and one pull per batch")
    args, env, command = parser.parse_args(), os.environ, own_command()
    if "TRAINING_ROLE" in env:
        node(args, Path(env["PADDLE_GLOO_FS_PATH"]), int(env["PADDLE_TRAINER_ID"]))
    confine()
    if "AuthenticAMD" in Path("/proc/cpuinfo").read_text():
        env["MKL_DEBUG_CPU_TYPE"] = "5"  # otherwise the bundled MKL leaves AVX2 unused
    with tempfile.TemporaryDirectory() as folder:
        env.update(
            PADDLE_PSERVERS_IP_PORT_LIST="127.0.0.1:7100", POD_IP="127.0.0.1", PADDLE_PORT="7100",
            PADDLE_TRAINER_ENDPOINTS="127.0.0.1:7101,127.0.0.1:7102", PADDLE_TRAINERS_NUM="2",
            PADDLE_WITH_GLOO="1", PADDLE_GLOO_RENDEZVOUS="2", PADDLE_GLOO_FS_PATH=folder,
            CPU_NUM="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1",
        )  # fmt: skip
        for role, rank in (("PSERVER", "0"), ("TRAINER", "0"), ("TRAINER", "1")):
            subprocess.Popen(command, env={**env, "TRAINING_ROLE": role, "PADDLE_TRAINER_ID": rank})
        if os.wait()[1] or os.wait()[1]:
            sys.exit("a process failed")
        rate = float(Path(folder, "rate0").read_text())
    common.report("paddle-fleet-fresh" if args.fresh else "paddle-fleet", args.workload, rate)


if __name__ == "__main__":
    main()
