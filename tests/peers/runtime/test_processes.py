"""Sharing a process with PyTorch."""

import pytest
from processes import python


@pytest.fixture(scope="module")
def digest():
    return python("import workload; print(workload.digest())", FASTNORM_NUM_THREADS="1")


@pytest.mark.parametrize("imports", ["torch, workload", "workload, torch"])
def test_pytorch_imported_before_or_after(imports, digest):
    source = f"""
        import {imports}, fastnorm
        threads = torch.get_num_threads()
        print(workload.digest())
        print(int((torch.ones(500, 500) @ torch.ones(500, 500)).exp2().isinf().sum()))
        print(workload.digest())
        fastnorm.set_num_threads(threads + 1)
        print(workload.digest(), torch.get_num_threads() == threads)
    """
    assert python(source, FASTNORM_NUM_THREADS="2").split() == [digest, "250000", digest, digest, "True"]
