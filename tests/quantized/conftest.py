import importlib.util
import os

collect_ignore_glob = [] if importlib.util.find_spec("bitsandbytes") else ["*.py"]
if not collect_ignore_glob:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would compile its kernels for the simulator.
    os.environ.update(
        HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO"
    )  # Both libraries would look for kernels on the Hub.
