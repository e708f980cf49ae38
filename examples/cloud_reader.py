"""Reads housing records from RecordIO parts through a master, with no shards and no torch.

    shoal data convert housing.data --to recordio --parts 4 --out parts
    shoal master --dir reading &
    python examples/cloud_reader.py --dir reading parts

Start several, and they share the records. With etcd, give each command `--etcd URL --job NAME` too.
"""

import argparse
from collections import defaultdict
from statistics import mean

import shoal

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "files", nargs="+", help="RecordIO parts whose records are lines of housing.data"
)
parser.add_argument("--etcd", help="its URL")
parser.add_argument("--job", help="the job's name in etcd")
parser.add_argument("--dir", help="without etcd, the master's folder")
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

sizes, prices = defaultdict(int), defaultdict(list)
with shoal.MasterClient(args.etcd, args.job, dir=args.dir) as client:
    client.set_dataset(args.files, format="recordio", epochs=args.epochs)
    for record in client:
        sizes[client.epoch] += 1
        # Paddle's own housing files hold pickles. Those are counted, and never opened.
        if not record.startswith(b"\x80") and len(values := record.split()) == 14:
            prices[client.epoch].append(float(values[-1]))

for epoch, size in sorted(sizes.items()):
    price = f", with a mean price of {mean(prices[epoch]):.2f}" if prices[epoch] else ""
    print(f"epoch {epoch}: {size} records{price}")
