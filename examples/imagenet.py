"""Trains ResNet-50 on a folder of images, sharded over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/imagenet.py --data FOLDER
    python examples/imagenet.py --xla --fake-data

The images lie in FOLDER/train/CLASS/ and FOLDER/val/CLASS/. The learning rate is 0.1 for each 256 images
of the global batch. It warms up for 5 epochs in 90, and then follows a cosine.
"""

import functools
import math
import random
import sys
from pathlib import Path

import torch
from classifier import Task, at_least, parser_for, run
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import Dataset

RESNET_50 = (3, 4, 6, 3)
SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def convolve(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.narrow, self.mix = convolve(inputs, width, 1), convolve(width, width, 3, stride)
        self.widen = convolve(width, 4 * width, 1)
        self.shortcut = nn.Identity() if inputs == 4 * width else convolve(inputs, 4 * width, 1, stride)
        nn.init.zeros_(self.widen[1].weight)  # so that the block starts out as its shortcut

    def forward(self, x):
        return (self.shortcut(x) + self.widen(self.mix(self.narrow(x).relu()).relu())).relu()


def resnet(classes, width=64, stages=RESNET_50):
    layers, inputs = [convolve(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)], width
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width << stage, stride=2 if stage and not block else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def optimizer(parameters, global_batch):
    return torch.optim.SGD(parameters, lr=0.1 * global_batch / 256, momentum=0.9, weight_decay=1e-4)


def random_box(width, height):
    """From 8% to all of the area, at an aspect ratio between 3:4 and 4:3, as far as the image has room."""
    area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
    across, down = min(math.sqrt(area * ratio), width), min(math.sqrt(area / ratio), height)
    left, top = random.uniform(0, width - across), random.uniform(0, height - down)
    return left, top, min(left + across, width), min(top + down, height)


def central_box(width, height):
    half = min(width, height) * 0.875 / 2
    return width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half


def images_by_class(folder):
    """Hidden files and folders, such as those that macOS and Jupyter leave, don't count."""
    found = {}
    for path in sorted(folder.glob("*/**/*")):
        parts = path.relative_to(folder).parts
        if path.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in parts):
            found.setdefault(parts[0], []).append(str(path))
    if not found:
        raise ValueError(f"There are no images in {folder / 'CLASS'}. Each class needs a folder of its own.")
    return found


class Images(Dataset):
    def __init__(self, paths, classes, size, augment):
        self.samples = [(path, label) for label, name in enumerate(classes) for path in paths.get(name, ())]
        self.size, self.augment = size, augment

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        try:
            with Image.open(path) as file:
                image = file.convert("RGB")
        except OSError as error:
            raise OSError(f"Can't read the image {path}: {error}") from None
        box = (random_box if self.augment else central_box)(*image.size)
        image = image.resize((self.size, self.size), Image.Resampling.BILINEAR, box)
        if self.augment and random.random() < 0.5:
            image = ImageOps.mirror(image)
        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(self.size, self.size, 3)
        return ((pixels / 255 - MEAN) / DEVIATION).permute(2, 0, 1), label


class Noise(Dataset):
    def __init__(self, seeds, size):
        self.seeds, self.size = seeds, size

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.seeds[index])
        return torch.randn(3, self.size, self.size, generator=generator), self.seeds[index] % 1000


def load(folder, size):
    """The names of the classes in the order of their labels, the training set and the held-out set."""
    training, held_out = images_by_class(folder / "train"), images_by_class(folder / "val")
    if unknown := sorted(held_out.keys() - training.keys()):
        raise ValueError(f"{folder / 'val' / unknown[0]} is a class that {folder / 'train'} does not have.")
    classes = sorted(training)
    return classes, Images(training, classes, size, True), Images(held_out, classes, size, False)


if __name__ == "__main__":
    parser = parser_for(__doc__, out="out/imagenet", batch_size=32, workers=4, warm_up=5 / 90)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, metavar="FOLDER", help="by default for 90 epochs")
    source.add_argument(
        "--fake-data",
        type=at_least(4),
        nargs="?",
        const=256,
        metavar="IMAGES",
        help="noise (256 images), by default for 1 epoch",
    )
    parser.add_argument("--image-size", type=at_least(32), default=224, help="default: %(default)s")
    parser.add_argument("--width", type=at_least(1), default=64, help="of the first layer (default: 64)")
    parser.add_argument(
        "--stages", type=at_least(1), nargs="+", default=RESNET_50, help="blocks in each (default: 3 4 6 3)"
    )
    args = parser.parse_args()
    args.epochs = args.epochs or (90 if args.data else 1)
    if args.data:
        try:
            classes, *datasets = load(args.data, args.image_size)
        except (OSError, ValueError) as error:
            sys.exit(str(error))
    else:
        classes, count = range(1000), args.fake_data
        datasets = [Noise(seeds, args.image_size) for seeds in (range(count), range(count, count * 5 // 4))]
    build = functools.partial(resnet, len(classes), args.width, args.stages)
    run(Task(build, Bottleneck, optimizer, *datasets), args)
