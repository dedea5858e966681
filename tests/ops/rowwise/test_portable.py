"""Random calls with any strides on the device are bitwise identical to contiguous calls on the CPU."""

import os

import pytest

from support.assertions import assert_bitwise_equal
from support.random_calls import RandomCall

CONFIGURATION_COUNT, VARIANT_COUNT = map(int, os.environ.get("ISONORM_RANDOM_CALLS", "17x2").split("x"))


@pytest.mark.parametrize("configuration", range(CONFIGURATION_COUNT))
def test_matches_the_contiguous_cpu_call(device, configuration):
    for variant in range(VARIANT_COUNT):
        call = RandomCall(configuration, variant)
        try:
            assert_bitwise_equal(call.run(device, scattered=True), call.run("cpu", scattered=False))
        except Exception as error:
            error.add_note(f"variant {variant}: {call}")
            raise
