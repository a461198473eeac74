import os

import pytest

from embedserve.engine.machine_memory import machine_memory_bytes

PHYSICAL = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
UNIT = "system.slice/embedserve.service"
V1 = f"5:cpu,cpuacct:/other\n4:memory:/{UNIT}\n0::/\n"
V1_UNLIMITED = 2**63 - 4096


@pytest.mark.parametrize(
    ("memberships", "limits", "expected"),
    [
        pytest.param(f"0::/{UNIT}\n", {f"{UNIT}/memory.max": 700}, 700, id="a unit"),
        pytest.param(
            f"0::/{UNIT}\n",
            {f"{UNIT}/memory.max": "max", "system.slice/memory.max": 900},
            900,
            id="its slice",
        ),
        pytest.param(f"0::/{UNIT}\n", {"user.slice/memory.max": 5}, PHYSICAL, id="another slice"),
        pytest.param("0::/\n", {"memory.max": 800}, 800, id="a container"),
        pytest.param(
            V1,
            {
                f"memory/{UNIT}/memory.limit_in_bytes": 600,
                "memory/other/memory.limit_in_bytes": 5,
                "memory/memory.limit_in_bytes": V1_UNLIMITED,
            },
            600,
            id="a unit in v1",
        ),
        pytest.param(V1, {"memory/memory.limit_in_bytes": 500}, 500, id="a container in v1"),
        pytest.param(V1, {"memory/memory.limit_in_bytes": V1_UNLIMITED}, PHYSICAL, id="no limit"),
    ],
)
def test_the_tightest_limit_over_this_process_counts(tmp_path, memberships, limits, expected):
    files = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()}
    for name, text in {"proc/self/cgroup": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine_memory_bytes(tmp_path) == expected
