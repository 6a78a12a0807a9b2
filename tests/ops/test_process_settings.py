import os
import subprocess
import sys

import pytest
import torch

from dirl.ops.exact_fp32 import use_exact_fp32


def test_tf32_stays_off_until_the_last_of_two_overlapping_contexts_closes():
    convolutions = torch.backends.cudnn.conv
    default = convolutions.fp32_precision
    first, second = (use_exact_fp32(torch.device("cuda")) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert convolutions.fp32_precision == "ieee"
    assert convolutions.fp32_precision == default == "tf32"


@pytest.mark.parametrize(("environment", "expected"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")])
def test_openmp_waits_passively_unless_the_user_chose(environment, expected):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"} | environment
    code = "import dirl, os, sys; print(os.environ['OMP_WAIT_POLICY'], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == [
        expected,
        "False",
    ]
