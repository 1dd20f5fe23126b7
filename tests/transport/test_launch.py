"""Jobs that torchrun starts, with no process group of the user's own."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import job

from composable_fsdp import ShardingError, fully_shard
from composable_fsdp.testing import RankPool


def torchrun(*args, transport):
    path = os.pathsep.join(filter(None, [str(Path(job.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    env = {
        **os.environ,
        "PYTHONPATH": path,
        "COMPOSABLE_FSDP_TRANSPORT": transport,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, args)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def result_of(agents, folder):
    try:
        outputs = [agent.communicate(timeout=240)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0] * len(agents), "\n".join(outputs)
    model, optimizer = job.build()
    job.train(model, optimizer, range(2), range(job.STEPS))
    result = torch.load(folder / "result.pt")
    torch.testing.assert_close(result["weights"], dict(model.state_dict()))
    return result


@pytest.mark.slow
def test_two_agents_as_on_two_hosts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    common = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}", "-m", "support.job", tmp_path]
    agents = [torchrun(f"--node-rank={node}", *common, transport="collectives") for node in range(2)]
    assert result_of(agents, tmp_path)["transport"] == "collectives"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "transport"),
    [("auto", "shared-memory"), pytest.param("collectives", "collectives", marks=pytest.mark.soak)],
)
def test_a_restarted_job_resumes_to_the_same_weights(tmp_path, choice, transport):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    result = result_of(
        [torchrun(*options, "-m", "support.job", tmp_path, "--crash", transport=choice)], tmp_path
    )
    assert (result["start"], result["transport"]) == (3, transport)


def test_a_child_that_was_sharded_before_the_ranks_started_is_refused():
    def program(folder):
        rank = dist.get_rank()
        dist.destroy_process_group()
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        model = torch.nn.Sequential(fully_shard(torch.nn.Linear(2, 2)), torch.nn.Linear(2, 2))
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
        with pytest.raises(ShardingError, match="0 was sharded before the present process group"):
            fully_shard(model)

    with RankPool(2) as pool, tempfile.TemporaryDirectory() as folder:
        pool.run(program, folder)
