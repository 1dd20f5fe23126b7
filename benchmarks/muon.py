"""Times the step of torch's Muon alone, on the blocks' matrices of a small transformer.

Ours goes through `distribute_optimizer`. Under DDP and FSDP2 every rank works on every matrix.
The method is that of compare.py.
"""

from common.comparison import main
from common.workloads import MUON

if __name__ == "__main__":
    main(__doc__, MUON, ["ours", "ours-wire", "replicate", "ddp", "fsdp2"], rounds=5)
