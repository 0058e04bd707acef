"""What takes a process of its own: other processors' builds, the disk cache, and DDP."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

AGREEMENT = """
import sys, torch, tn_lightning as tnl
tnl.LSTM(2, 3, backend="torch")(torch.ones(1, 2))
tnl.LSTM(2, 3).double()(torch.ones(1, 2).double())
assert "numba" not in sys.modules

from tn_lightning.testing.backend_case import Case, Trial, assert_agree
from tnl_fused_lstm.cpu import layer
from tnl_fused_lstm.cpu.kernels.machine import WIDTH

torch.set_num_threads(2)
for groups, cell in (1, "lstm"), (2, "lstm"), (1, "gru"), (2, "gru"), (1, "scan"):
    layer.share_out = lambda threads, steps, lanes, *sizes: (2, min(groups, lanes))
    for sizes in (60, 15, 290, 75), (1, 3, 2, 5), (7, 5, 16, 33):
        trial = Trial(Case(*sizes, ragged=cell != "scan", resets=0.1, layer=cell), "fused")
        assert_agree(trial.actual(), trial.expected(), 5e-5)
for module in tnl.LSTM(2, 3), tnl.GRU(2, 3):
    with torch.autocast("cpu", torch.bfloat16):
        module(torch.ones(20, 2))
    assert module.last_backend == "torch"
print(WIDTH)
"""
DDP = """
import gc, sys, weakref, torch, tn_lightning as tnl
import torch.distributed.nn  # DDP imports it, and its default arguments would hold a group made earlier.
from torch import distributed

rank, store = int(sys.argv[1]), sys.argv[2]
distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
group = weakref.ref(distributed.group.WORLD)
torch.manual_seed(0)
torch.set_num_threads(2)
lstm, input, lengths = tnl.LSTM(16, 64, 2), torch.randn(2, 30, 8, 16), torch.randint(1, 31, (2, 8))
loss = sum(lstm(input[i], lengths=lengths[i])[0].sum() for i in range(2)) / 2
expected = torch.autograd.grad(loss, list(lstm.parameters()))
parallel = torch.nn.parallel.DistributedDataParallel(lstm)
parallel(input[rank], lengths=lengths[rank])[0].sum().backward()
torch.testing.assert_close(tuple(parameter.grad for parameter in lstm.parameters()), expected)
print(lstm.last_backend)

del parallel
gc.collect()
distributed.destroy_process_group()
assert group() is None, "a gloo thread that outlives Python aborts the process"
"""


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_WAIT_POLICY": "PASSIVE"} | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("width", [8, 4])
def test_a_narrower_build_compiles_once_and_leaves_bfloat16_to_torch(tmp_path, width):
    target = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    if width == 8:
        if platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT":
            pytest.skip("needs AVX2")
        target |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    first = python(AGREEMENT, **target)
    assert first.stdout.split() == [str(width)] and first.stderr.count("Compiling the fused LSTM") == 1
    # This time OpenMP also grants fewer threads than the job was planned for.
    second = python(AGREEMENT, OMP_THREAD_LIMIT="1", **target)
    assert second.stdout == first.stdout and "Compiling" not in second.stderr


def test_ddp_averages_the_gradients(tmp_path):
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda rank: python(DDP, rank, (tmp_path / "store").as_uri()), "01")
        assert [result.stdout.split()[-1] for result in results] == ["fused", "fused"]
