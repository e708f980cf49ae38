"""Every Python process of a side starts here, and notes each file of Shoal that it imports.

An editable install would silently supply whatever PYTHONPATH lacks, even a single submodule.
"""

import os
import sys


class Witness:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "shoal":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.has_location:
            words = sys.orig_argv
            command = words[words.index("shoal") + 1] if "shoal" in words else "script"
            with open(os.environ["IMPORTS_FILE"], "a") as file:
                file.write(f"{command} {spec.origin}\n")
        return spec


sys.meta_path.insert(0, Witness())
