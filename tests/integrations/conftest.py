import os

# Read when the libraries are imported, here and in the ranks.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
