"""How many threads there are."""

import sys

import pytest
from processes import import_error, python

import fastnorm as fn
from fastnorm._platform import linux
from fastnorm.runtime.threads import default_count

PRINT_COUNT = "import fastnorm; print(fastnorm.get_num_threads())"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses affinity or /proc")


def version_2(group, limits):
    files = {f"sys/fs/cgroup{directory}/cpu.max": f"{limit} 100000\n" for directory, limit in limits.items()}
    return files | {"proc/self/cgroup": f"0::{group}\n"}


def version_1(quota, group="/", directory="cpu"):
    return {
        "proc/self/cgroup": f"5:memory:{group}\n4:cpuset:{group}\n3:cpu,cpuacct:{group}\n",
        f"sys/fs/cgroup/{directory}/cpu.cfs_quota_us": f"{quota}\n",
        f"sys/fs/cgroup/{directory}/cpu.cfs_period_us": "100000\n",
    }


# On a machine with 8 CPUs.
MACHINES = {
    "no cgroups": ({}, 8),
    "v2, unlimited": (version_2("/", {"/": "max"}), 8),
    "v2, one CPU": (version_2("/", {"/": 100000}), 1),
    "v2, half a CPU": (version_2("/", {"/": 50000}), 1),
    "v2, three CPUs": (version_2("/", {"/": 300000}), 3),
    "v2, more than there are": (version_2("/", {"/": 6400000}), 8),
    "v2, own group": (version_2("/pod", {"/": "max", "/pod": 200000}), 2),
    "v2, tighter parent": (version_2("/pod/app", {"/pod": 200000, "/pod/app": 400000}), 2),
    "v2, a space in the path": (version_2("/my pod", {"/my pod": 200000, "/my": 100000}), 2),
    "v2, group mounted as the root": (version_2("/docker/abc", {"/": 100000}), 1),
    "v2, unreadable limit": (version_2("/", {"/": "what"}), 8),
    "v1, unlimited": (version_1(-1), 8),
    "v1, one CPU": (version_1(100000), 1),
    "v1, own group": (version_1(200000, "/docker/abc", "cpu/docker/abc"), 2),
    "v1, a space in the path": (version_1(200000, "/a b:c", "cpu/a b:c"), 2),
    "v1, group mounted as the root": (version_1(300000, "/docker/abc"), 3),
}


@pytest.fixture
def machine(tmp_path):
    def with_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return with_files


@linux_only
@pytest.mark.parametrize(("files", "expected"), MACHINES.values(), ids=MACHINES)
def test_the_default_respects_cgroup_quotas(machine, files, expected):
    assert linux.cpu_count(set(range(8)), machine(files)) == expected


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"FASTNORM_NUM_THREADS": "5", "OMP_NUM_THREADS": "3"}, 5),
        ({"OMP_NUM_THREADS": "3"}, 3),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        # Another library's variable is no reason to fail.
        ({"OMP_NUM_THREADS": ""}, 1),
        ({"OMP_NUM_THREADS": "many"}, 1),
        ({"OMP_NUM_THREADS": "0"}, 1),
    ],
    ids=str,
)
def test_the_environment_comes_before_the_quota(environ, expected):
    assert default_count(environ, 1) == expected


@pytest.mark.parametrize("variable", ["FASTNORM_NUM_THREADS", "OMP_NUM_THREADS"])
def test_the_environment_is_read_at_import(variable):
    assert python(PRINT_COUNT, **{variable: "3"}) == "3"


@pytest.mark.parametrize("value", ["0", "many", "257"])
def test_a_bad_count_in_the_environment_is_named(value):
    assert "FASTNORM_NUM_THREADS" in import_error(FASTNORM_NUM_THREADS=value)


@linux_only
def test_binding_threads_to_cores_does_not_lower_the_default():
    assert python(f"import os; {PRINT_COUNT}", OMP_PROC_BIND="true") == python(f"import os; {PRINT_COUNT}")


@linux_only
def test_the_default_respects_affinity():
    assert python(f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); {PRINT_COUNT}") == "1"


@pytest.mark.parametrize("count", [1, 3, 256])
def test_setting_the_count(count):
    fn.set_num_threads(count)
    assert fn.get_num_threads() == fn.runtime_info()["threads"] == count


@pytest.mark.parametrize("count", [0, -1, 257, 2**40, 1.5, "2", None])
def test_a_bad_count_changes_nothing(count):
    before = fn.get_num_threads()
    with pytest.raises((ValueError, TypeError), match=r"^set_num_threads\b"):
        fn.set_num_threads(count)
    assert fn.get_num_threads() == before


@linux_only
def test_only_large_calls_start_threads():
    source = """
        import os, numpy as np, fastnorm as fn
        before = len(os.listdir("/proc/self/task"))
        for shape in (1, 768), (1, 1_000_000):
            fn.layer_norm(np.ones(shape, "f"))
            print(len(os.listdir("/proc/self/task")) - before)
    """
    assert python(source, FASTNORM_NUM_THREADS="3").split() == ["0", "2"]
