"""Arguments, memory, CUDA graphs, export and DTensors. tests/runtime has the checks that all operations share."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import isonorm
from support import logprobs_spec
from support.assertions import assert_bitwise_equal
from support.logprobs_cases import run_forward_backward
from support.operators import CallsModule
from support.tensors import FP32, randn

LOGITS, TOKEN_IDS = randn(2, 3, 70), torch.tensor([[0, 69, -100], [5, 5, 6]])
INVALID_ARGUMENTS = [
    ({"logits": [1.0]}, TypeError, "logits must be a tensor"),
    ({"logits": LOGITS.double()}, TypeError, "logits must have dtype"),
    ({"logits": LOGITS[0, 0, 0]}, ValueError, "logits must have a last dimension"),
    ({"logits": LOGITS[..., :0]}, ValueError, "logits must have a last dimension"),
    ({"logits": LOGITS[..., :1].expand(2, 3, 2**20 + 1)}, ValueError, "logits must have a last dimension"),
    ({"token_ids": None}, TypeError, "token_ids must be a tensor"),
    ({"token_ids": 3}, TypeError, "token_ids must be a tensor"),
    ({"token_ids": TOKEN_IDS.float()}, TypeError, "token_ids must have dtype int32 or int64"),
    ({"token_ids": TOKEN_IDS[:1]}, ValueError, "token_ids must have shape"),
    ({"token_ids": TOKEN_IDS[:, 0]}, ValueError, "token_ids must have shape"),
    ({"token_ids": TOKEN_IDS[..., None, None]}, ValueError, "token_ids must have shape"),
    ({"token_ids": TOKEN_IDS.to("meta")}, ValueError, "token_ids must be on the device of logits"),
    *(({"temperature": value}, ValueError, "temperature must be from") for value in (0, -1.0, torch.inf, torch.nan)),
    *(({"temperature": value}, TypeError, "temperature must be a tensor or a number") for value in (None, [1.0])),
    ({"temperature": torch.ones(2)}, ValueError, "temperature must broadcast"),
    ({"temperature": torch.ones(2, 3, 70)}, ValueError, "temperature must broadcast"),
    ({"temperature": TOKEN_IDS}, TypeError, "temperature must have dtype"),
    ({"temperature": torch.ones(3, device="meta")}, ValueError, "temperature must be on the device of logits"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), INVALID_ARGUMENTS)
def test_invalid_argument_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        isonorm.token_logprobs(**{"logits": LOGITS, "token_ids": TOKEN_IDS} | arguments)


def test_temperature_gradient_raises():
    logprobs = isonorm.log_softmax(LOGITS, temperature=torch.ones(3, requires_grad=True))
    with pytest.raises(NotImplementedError, match="temperature has no gradient"):
        logprobs.sum().backward()


@pytest.mark.parametrize(("row_count", "ids_per_row"), [(0, 2), (3, 0)])
def test_empty_calls(device, row_count, ids_per_row):
    logits, dy = randn(row_count, 70, device=device), torch.ones(row_count, ids_per_row, device=device)
    assert isonorm.log_softmax(logits).shape == logits.shape
    logprobs, gradient = run_forward_backward(isonorm.token_logprobs, logits, dy, dy.long())
    assert logprobs.shape == dy.shape
    assert_bitwise_equal(gradient, torch.zeros_like(logits))


def test_more_ids_than_one_block(device):
    logits, token_ids = randn(2, 70), torch.arange(300).view(2, 150) % 71
    dy = randn(2, 150, dtype=FP32, seed=1)
    assert_bitwise_equal(
        run_forward_backward(isonorm.token_logprobs, logits.to(device), dy.to(device), token_ids.to(device)),
        (logprobs_spec.token_logprobs(logits, token_ids), logprobs_spec.compute_logit_gradients(logits, dy, token_ids)),
    )


def test_token_logprobs_allocates_only_the_gradient():
    logits, token_ids = randn(16, 50257).requires_grad_(), torch.arange(16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        isonorm.token_logprobs(logits, token_ids).sum().backward()
    allocated_bytes = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert logits.nbytes <= allocated_bytes < 1.02 * logits.nbytes


def test_program_exported_without_gradients_can_be_trained():
    module = CallsModule({"token_logprobs": lambda x, ids: isonorm.token_logprobs(x, ids, temperature=0.7)})
    exported, dy = torch.export.export(module, (LOGITS, TOKEN_IDS)).module(), randn(2, 3, dtype=FP32)
    assert_bitwise_equal(
        run_forward_backward(lambda x: exported(x, TOKEN_IDS)[0], LOGITS, dy),
        run_forward_backward(lambda x: module(x, TOKEN_IDS)[0], LOGITS, dy),
    )


def test_compiled_function_follows_a_scalar_temperature():
    torch.compiler.reset()
    compiled = torch.compile(isonorm.log_softmax, fullgraph=True, backend="aot_eager")
    for temperature in (0.5, 0.7, 1.3):
        assert_bitwise_equal(compiled(LOGITS, temperature=temperature), logprobs_spec.log_softmax(LOGITS, temperature))


@pytest.mark.gpu
def test_cuda_graph_follows_its_inputs():
    logits, temperature = randn(3, 50257, device="cuda"), torch.ones(3, device="cuda")
    token_ids = torch.zeros(3, dtype=torch.int64, device="cuda")

    def compute_results():
        return (
            isonorm.log_softmax(logits, temperature=temperature),
            isonorm.token_logprobs(logits, token_ids, temperature=temperature),
        )

    compute_results()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = compute_results()
    logits.copy_(randn(3, 50257, seed=1))
    temperature.copy_(torch.tensor([0.5, 0.7, 2.0]))
    token_ids.copy_(torch.tensor([50256, -100, 9]))
    graph.replay()
    assert_bitwise_equal(
        results,
        (logprobs_spec.log_softmax(logits, temperature), logprobs_spec.token_logprobs(logits, token_ids, temperature)),
    )


def check_sharded_calls(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    mesh, temperature = init_device_mesh("cpu", (2,)), torch.tensor([[0.5], [2.0]])
    for placement, expected_placement in [(Shard(0), Shard(0)), (Shard(1), Shard(1)), (Shard(2), Replicate())]:
        for function, arguments, options in [
            (isonorm.log_softmax, (), {"temperature": temperature[..., None]}),
            (isonorm.token_logprobs, (TOKEN_IDS,), {"temperature": temperature}),
            (isonorm.token_logprobs, (torch.stack([TOKEN_IDS, TOKEN_IDS.flip(0)], -1),), {"temperature": temperature}),
        ]:
            dy = function(LOGITS, *arguments, **options)
            sharded = distribute_tensor(LOGITS, mesh, [placement]), distribute_tensor(dy, mesh, [expected_placement])
            logprobs, gradient = run_forward_backward(function, *sharded, *arguments, **options)
            assert logprobs.placements == (expected_placement,)
            assert_bitwise_equal(
                (logprobs.full_tensor(), gradient.full_tensor()),
                run_forward_backward(function, LOGITS, dy, *arguments, **options),
            )
    dist.destroy_process_group()


def test_dtensor_rows_stay_sharded(tmp_path):
    # Fill the disk cache, so that the ranks do not both compile the same kernels.
    run_forward_backward(isonorm.log_softmax, LOGITS, LOGITS.float(), temperature=torch.ones(3))
    run_forward_backward(isonorm.token_logprobs, LOGITS, TOKEN_IDS.float(), TOKEN_IDS, temperature=torch.ones(3))
    torch.multiprocessing.spawn(check_sharded_calls, (tmp_path,), 2)
