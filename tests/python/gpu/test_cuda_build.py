"""What can be checked of the CUDA module without a GPU."""

import importlib.util
import re
import shutil
import subprocess

import pytest

AMPERE_AND_ADA = 101_376  # bytes of shared memory that a thread block can have on sm_86 and sm_89
MAX_DYNAMIC = 4096 * 4  # a float for each of the most query heads


def test_every_kernel_fits_the_shared_memory_of_consumer_cards():
    """Those cards run the sm_80 code. Each kernel is compiled for every head size up to 512."""
    module, tool = importlib.util.find_spec("sparse_kv._cuda"), shutil.which("cuobjdump")
    if not module or not tool:
        pytest.skip("needs a build with nvcc, and cuobjdump")
    usage = subprocess.run([tool, "-res-usage", module.origin], capture_output=True, text=True, check=True).stdout
    sizes = [int(size) for size in re.findall(r"SHARED:(\d+)", usage)]
    assert len(sizes) > 30 and max(sizes) + MAX_DYNAMIC <= AMPERE_AND_ADA
