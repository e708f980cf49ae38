"""Peer: TensorFlow's ParameterServerStrategy, with 1 server and 2 trainers.

Per batch, a trainer reads every dense parameter from the server, computes the gradients
and sends them back; the server applies Adam (one fused op per tensor), and the trainer's
next batch waits for that. Nothing is merged, and trainers never wait for each other.
For the table, only the batch's distinct rows are read, sent and updated (lazy Adam).
A fourth process, the ClusterCoordinator, hands out calls of --steps-per-call batches.
Each process has 1 intra-op thread and 2 inter-op threads (with 1, start-up hangs).
"""

import os
import subprocess
import time
from itertools import pairwise

from benchmarks.peers.arrays import make_batches
from benchmarks.peers.loopback import confine, own_command
from benchmarks.support import common
from benchmarks.support.common import BATCHES, DIM, FIELDS, ROWS, WIDTHS

CLUSTER = {"ps": ["127.0.0.1:7100"], "worker": ["127.0.0.1:7101", "127.0.0.1:7102"]}
LR, BETA1, BETA2, EPS = 1e-3, 0.9, 0.999, 1e-8


def coordinate(tf, workload, seconds, steps_per_call):
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(CLUSTER), rpc_layer="grpc"
    )
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

    def parameter(shape, std):  # the value and its two Adam moments
        return [tf.Variable(tf.random.normal(shape, stddev=s)) for s in (std, 0.0, 0.0)]

    with strategy.scope():
        count = tf.Variable(0.0)
        table = parameter([ROWS, DIM], 0.01) if workload == "sparse" else None
        dense = []
        for n, m in pairwise(WIDTHS[workload]):
            dense += [parameter([n, m], n**-0.5), parameter([m], 0.0)]

    def loss_of(weights, x, y):
        h = tf.reshape(x, [-1, WIDTHS[workload][0]])
        for i in range(0, len(weights), 2):
            h = tf.nn.bias_add((tf.nn.relu(h) if i else h) @ weights[i], weights[i + 1])
        if workload == "tiny":
            return tf.reduce_mean(tf.square(h - y))
        if workload == "dense":
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, h))
        fm = tf.square(tf.reduce_sum(x, 1)) - tf.reduce_sum(tf.square(x), 1)
        logit = h + 0.5 * tf.reduce_sum(fm, 1, keepdims=True)
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, logit))

    def step(x, y):
        weights = [w.read_value() for w, _, _ in dense]
        if table:
            ids, where = tf.unique(tf.reshape(x, [-1]))
            weights.append(table[0].sparse_read(ids))
        with tf.GradientTape() as tape:
            tape.watch(weights)
            if table:
                x = tf.reshape(tf.gather(weights[-1], where), [-1, FIELDS, DIM])
            loss = loss_of(weights[: len(dense)], x, y)
        grads = [tf.convert_to_tensor(g) for g in tape.gradient(loss, weights)]
        with tf.device(count.device):  # the optimizer runs on the server
            t = count.assign_add(1.0)
            power1, power2 = BETA1**t, BETA2**t
            for (w, m, v), g in zip(dense, grads[: len(dense)], strict=True):
                tf.raw_ops.ResourceApplyAdam(
                    var=w.handle, m=m.handle, v=v.handle, grad=g, lr=LR, epsilon=EPS,
                    beta1=BETA1, beta2=BETA2, beta1_power=power1, beta2_power=power2,
                )  # fmt: skip
            if table:
                m = BETA1 * table[1].sparse_read(ids) + (1 - BETA1) * grads[-1]
                v = BETA2 * table[2].sparse_read(ids) + (1 - BETA2) * tf.square(grads[-1])
                delta = LR * tf.sqrt(1 - power2) / (1 - power1) * m / (tf.sqrt(v) + EPS)
                table[0].scatter_sub(tf.IndexedSlices(delta, ids))
                table[1].scatter_update(tf.IndexedSlices(m, ids))
                table[2].scatter_update(tf.IndexedSlices(v, ids))
        return loss

    @tf.function
    def steps(batches):
        loss = 0.0
        for _ in tf.range(steps_per_call):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            loss = strategy.run(step, next(batches))
        return loss

    def run(calls):
        start = time.perf_counter()
        losses = [coordinator.schedule(steps, (batches,)) for _ in range(calls)]
        coordinator.join()
        elapsed = time.perf_counter() - start
        print(f"{calls * steps_per_call} batches, {elapsed:.2f} s, loss {losses[-1].fetch():.4f}")
        return calls / elapsed

    xs, ys = make_batches(workload, 0)
    ys = ys[..., 0] if workload == "dense" else ys
    data = tf.data.Dataset.from_tensor_slices((xs, ys)).shuffle(BATCHES).repeat()
    batches = iter(coordinator.create_per_worker_dataset(data))
    run(2)  # tracing
    rate = run(2 * round(1 + run(2) / 2))  # warm-up, which also sizes the measured run
    return run(2 * round(1 + rate * seconds / 2)) * steps_per_call


def main():
    parser = common.parser()
    parser.add_argument("--steps-per-call", type=int, default=8)
    args, role = parser.parse_args(), os.environ.get("BENCH_ROLE")
    confine()
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="2")
    os.environ.update(OMP_NUM_THREADS="1", TF_CPP_MIN_LOG_LEVEL="2")
    for task in () if role else ("ps:0", "worker:0", "worker:1"):
        subprocess.Popen(own_command(), env={**os.environ, "BENCH_ROLE": task})
    import tensorflow as tf

    if role:
        job, index = role.split(":")
        tf.distribute.Server(CLUSTER, job, int(index), protocol="grpc").join()
    rate = coordinate(tf, args.workload, args.seconds, args.steps_per_call)
    common.report("tensorflow", args.workload, rate)
    os._exit(0)


if __name__ == "__main__":
    main()
