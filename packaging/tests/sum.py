"""Uses an installed wheel, and checks what it says of itself."""

import array
import sys
from importlib import metadata

import ccl

package = metadata.distribution("ccl")
assert package.version == ccl.__version__ and "all_reduce" in package.read_text("METADATA")
assert [it.value for it in package.entry_points.select(group="torch.distributed.backends")]
assert all((ccl.home() / it).exists() for it in ("py.typed", "_native.pyi", "torch/__init__.py"))

with ccl.Communicator.from_env() as comm:
    value = array.array("f", [7])
    comm.all_reduce(value)
    sys.stdout.write(f"the sum over {comm.size} ranks is {value[0]:g}\n")
