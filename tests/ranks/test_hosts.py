"""Two torchrun agents, each in a network namespace of its own, joined by a virtual cable."""

import contextlib
import os
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch

from tests.support import ROOT, wait_until

ADDRESSES = "192.0.2.1", "192.0.2.2"
SAMPLES = 960

TRAIN = f"""
    import os, pathlib, time
    import torch, torch.distributed as dist
    import safeloader
    from torchdata.datapipes.iter import IterableWrapper

    # torchrun keeps its store over a restart, and torch's own group may read the old addresses there.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    pipe = IterableWrapper(range({SAMPLES})).shuffle().sharding_filter().batch(4).collate()
    service = safeloader.SequentialReadingService(
        safeloader.DistributedReadingService(60), safeloader.MultiProcessingReadingService(2, "fork")
    )
    loader, steps = safeloader.SafeDataLoader2(pipe, reading_service=service), []
    if os.path.exists("checkpoint.pt"):
        state, steps = torch.load("checkpoint.pt")
        loader.load_state_dict(state)
    for batch in loader:
        model(batch[:, None].float()).sum().backward()
        optimizer.step()
        batches = [torch.empty_like(batch) for _ in range(dist.get_world_size())]
        dist.all_gather(batches, batch)
        steps.append(torch.cat(batches).tolist())
        if dist.get_rank() == 0:
            torch.save((loader.state_dict(), steps), "unfinished.pt")
            os.replace("unfinished.pt", "checkpoint.pt")
        while len(steps) == 15:  # Until the other host is killed.
            pathlib.Path("waiting").touch()
            dist.barrier()
            time.sleep(0.1)
    loader.shutdown()
    dist.destroy_process_group()
"""


def inside(host, *command):
    return ["nsenter", f"--net=/proc/{host.pid}/ns/net", *command]


def kill_with_children(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            for each in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
    process.wait()


@pytest.fixture
def hosts():
    """Two processes, whose namespaces reach each other and nothing else."""
    with contextlib.ExitStack() as stack:
        try:
            holders = []
            for _ in ADDRESSES:
                command = ["unshare", "--net", "sh", "-c", "echo made; read end"]
                holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
                holders.append(stack.enter_context(holder))
                if not holder.stdout.readline():
                    raise PermissionError("unshare failed")
            first, second = holders
            cable = f"ip link add cable type veth peer name cable netns {second.pid}"
            subprocess.run(inside(first, *cable.split()), check=True)
            for holder, address in zip(holders, ADDRESSES, strict=True):
                for words in f"addr add {address}/24 dev cable", "link set cable up", "link set lo up":
                    subprocess.run(inside(holder, "ip", *words.split()), check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces here: {error}")
        yield holders


@pytest.mark.soak
@pytest.mark.timeout(400)
def test_one_host_finishes_the_epoch_after_the_other_is_killed(hosts, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(TRAIN))
    log = tmp_path / "log"
    with contextlib.ExitStack() as stack:
        output, agents = stack.enter_context(log.open("w")), []
        for number, (host, address) in enumerate(zip(hosts, ADDRESSES, strict=True)):
            torchrun = (
                "-m torch.distributed.run --nnodes=1:2 --nproc-per-node=2 --max-restarts=1 --rdzv-id=test "
                f"--rdzv-backend=c10d --rdzv-endpoint={ADDRESSES[0]}:29400 --local-addr={address} "
                f"--rdzv-conf=is_host={int(not number)},last_call_timeout=15,keep_alive_interval=2 train.py"
            )
            agent = subprocess.Popen(
                inside(host, sys.executable, *torchrun.split()),
                cwd=tmp_path,
                env={**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "cable"},
                stdout=output,
                stderr=output,
            )
            stack.callback(kill_with_children, agent)
            agents.append(agent)
        wait_until(lambda: (tmp_path / "waiting").exists() or agents[0].poll() is not None, 180)
        kill_with_children(agents[1])
        assert agents[0].wait(180) == 0, log.read_text()
    _, steps = torch.load(tmp_path / "checkpoint.pt")
    assert [len(step) for step in steps] == [16] * 15 + [8] * 90
    assert sorted(sample for step in steps for sample in step) == list(range(SAMPLES))
