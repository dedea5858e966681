"""Sequence parallelism with DTensor. Run it with `torchrun --standalone --nproc-per-node 2 two_ranks.py`."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import isonorm

device, backend = ("cuda", "nccl") if torch.cuda.device_count() >= 2 else ("cpu", "gloo")
torch.distributed.init_process_group(backend)  # with any GPU present, the default backend needs one per rank
mesh = init_device_mesh(device, (2,))
torch.manual_seed(0)
x, weight = torch.randn(1000, 512).to(device), torch.randn(512).to(device)
unsharded = isonorm.rms_norm(x, weight)

for dim, name in enumerate(("rows", "columns")):
    y = isonorm.rms_norm(distribute_tensor(x, mesh, [Shard(dim)]), weight)
    differing_count = int((y.full_tensor() != unsharded).sum())
    if mesh.get_rank() == 0:
        print(f"Sharded by {name}: the result is {y.placements[0]!r}, and {differing_count} values differ")
torch.distributed.destroy_process_group()
