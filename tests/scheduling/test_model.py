import pytest
from support import every_loop
from support.model import check_programs, small_simulator


@pytest.mark.anyio
@pytest.mark.usefixtures("either_wait")
@every_loop
async def test_random_programs_agree_with_the_model(device):
    await check_programs(small_simulator(0) if device else device, range(60))
