"""What the fork server does once, so that no process of a test has to."""

import importlib

import shoal
from shoal.pserver.precompile import compile_dense

for module in ("torch._dynamo", "shoal.cli.app", "shoal.master.process", "shoal.pserver.process"):
    importlib.import_module(module)
for name in shoal.__all__:
    getattr(shoal, name)
compile_dense()
