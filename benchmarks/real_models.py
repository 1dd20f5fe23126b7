"""The comparison of compare.py on Hugging Face's GPT-2 (124M) and ResNet-50, with random weights.

    gpt2         every weight is trained
    gpt2-lora    a frozen base with peft's adapters of rank 8
    gpt2-bf16    computes in bfloat16 and stores float32; DDP uses autocast
    gpt2-zero2   weights stay gathered from forward to backward; DDP is as in gpt2
    resnet50     images of 224 by 224 pixels

If DeepSpeed is installed, its ZeRO-3 takes part (ZeRO-2 in gpt2-zero2).
"""

from importlib.util import find_spec

from common.comparison import main
from common.workloads import REAL

if __name__ == "__main__":
    optional = ["deepspeed"] if find_spec("deepspeed") else []
    main(__doc__, REAL, ["ours", "ours-wire", "ours-cache", "fsdp2", "ddp", *optional], rounds=1)
