"""Usage: compressed.py COMPRESSION SCRIPT [ARGS]. Runs the script with that on its Trainer."""

import os
import runpy
import sys
from functools import partialmethod

import shoal

compression, *sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
shoal.Trainer.__init__ = partialmethod(shoal.Trainer.__init__, compression=compression)
runpy.run_path(sys.argv[0], run_name="__main__")
