"""Format 1 is permanent. `format-1/` was written by the first release, and is never written again."""

import hashlib
import json
import zlib
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from composable_fsdp import full_state_dict, fully_shard, load_checkpoint, save_checkpoint

KEPT = Path(__file__).parent / "format-1"
PLAIN = {
    "step": 3,
    5: (1.5, float("inf"), b"\x00", None, True, "é", 2**70),
    "kinds": [
        *(OrderedDict(b=1, a=2), Counter("aab"), {1}, frozenset("a"), torch.Size([2]), deque([1], 3)),
        *(bytearray(b"a"), 1j, range(1, 5, 2), torch.half, torch.device("cpu"), Path("a/b"), numpy.int16(7)),
    ],
}
TENSORS = {
    "best": torch.tensor([1, 2]),
    "bytes only": torch.tensor([1 + 2j], dtype=torch.complex128),
    "empty": torch.zeros(0, 2),
    "array": numpy.arange(6.0).reshape(2, 3),
    "sparse": torch.eye(2).to_sparse(),
}


class Noting(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def make():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), Noting(3, 3))
    model[3].weight = model[2].weight
    fully_shard(model[0], flatten_parameters=True, shard_size_multiple=1)
    return fully_shard(model), torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.25)


def ramp(tensor):
    return torch.arange(float(tensor.numel())).view(tensor.shape)


def write(path):
    model, optimizer = make()
    for param in model.parameters():
        param.detach().copy_(ramp(param))
        optimizer.state[param]["momentum_buffer"] = -param.detach()
    model[1].running_mean.fill_(dist.get_rank() + 1)
    model[3].note = f"rank {dist.get_rank()}"
    optimizer.param_groups[0]["lr"] = 0.125
    torch.manual_seed(dist.get_rank())
    own = {"position": torch.tensor(dist.get_rank() * 10)}
    save_checkpoint(path, model, optimizer, extra=(PLAIN, TENSORS), rank_extra=own)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_a_checkpoint_of_format_1_loads(wire, world):
    def run(path):
        (model, optimizer), rank = make(), dist.get_rank() if world == 2 else 0
        if world == 2:
            result = load_checkpoint(path, model, optimizer)
            assert result.rank_extra == {"position": rank * 10}
            assert torch.initial_seed() == rank
        else:
            with pytest.warns(UserWarning, match="world size 2"):
                result = load_checkpoint(path, model, optimizer)
        assert repr(result.extra[0]) == repr(PLAIN)
        assert_close(result.extra[1], TENSORS, rtol=0, atol=0)
        assert model[3].note == f"rank {rank}"
        state = full_state_dict(model, rank0_only=False)
        for name, param in model.named_parameters():
            assert_close(state[name], ramp(param))
            assert_close(optimizer.state[param]["momentum_buffer"].full_tensor(), -ramp(param))
        assert state["1.running_mean"].tolist() == [rank + 1] * 3
        assert optimizer.param_groups[0]["lr"] == 0.125

    wire(run, KEPT, world=world)


def test_the_documented_format_is_enough_to_read_and_check_a_checkpoint(wire, tmp_path):
    wire(write, tmp_path)
    manifest, files = json.loads((tmp_path / "manifest.json").read_text()), []
    checksum = manifest.pop("checksum")
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    assert hashlib.sha256(canonical.encode()).hexdigest() == checksum
    for file in manifest["files"]:
        data = (tmp_path / file["name"]).read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        assert (len(data), hashlib.sha256(data[:end]).hexdigest()) == (file["bytes"], file["header_sha256"])
        assert json.loads(data[8:end])["__metadata__"]["crc32"] == f"{zlib.crc32(data[end:]):08x}"
        files.append(load_file(tmp_path / file["name"]))
    for key in ("0.weight", "0.bias", "3.weight"):
        name = dict(manifest["state"]["model"])[key]["tensor"]
        entry = manifest["tensors"][name]
        pieces = [
            files[rank][name].flatten() for rank in manifest["groups"][entry["group"]] if name in files[rank]
        ]
        tensor = torch.cat(pieces).view(entry["shape"])
        assert_close(tensor, ramp(tensor))
