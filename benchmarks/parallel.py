"""Sharding beside tensor, expert and pipeline parallelism, on a mesh of 2 x 2 ranks.

Both libraries get the same meshes, the same DTensors and the same schedule. The method is that of compare.py.
"""

from common.comparison import main
from common.parallel import PARALLEL

if __name__ == "__main__":
    main(__doc__, PARALLEL, ["ours", "ours-wire", "fsdp2"], rounds=3, world=4)
