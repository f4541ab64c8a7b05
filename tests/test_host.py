import os

import pytest

from mlserver_llm import host


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def machine(membership, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return machine


V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "200000", **V1_PERIOD}, 2),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", **V1_PERIOD}, 64),
    ],
)
def test_threads_follow_the_quota_on_a_64_core_host(machine, membership, files, cpus):
    assert host.usable_cpus(machine(membership, files)) == cpus


def test_free_memory_is_the_limit_less_what_cannot_be_dropped(machine):
    stat = "anon 300\nactive_file 100\ninactive_file 400\n"
    files = {"memory.max": "1000", "memory.current": "900", "memory.stat": stat}
    assert host.free_memory(machine("0::/", files)) == 600


def test_a_system_without_proc_cgroups_or_affinity(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert host.usable_cpus(tmp_path) == os.cpu_count()
    assert host.free_memory(tmp_path) > 1 << 20


@pytest.mark.parametrize(
    ("membership", "files", "kills"),
    [
        ("0::/", {"memory.events": "oom 9\noom_kill 2\noom_group_kill 0"}, 2),
        ("4:memory:/a", {"memory/a/memory.oom_control": "oom_kill_disable 0\noom_kill 3"}, 3),
        ("0::/", {"../../../proc/vmstat": "pgfault 5\noom_kill 4"}, 4),
        ("0::/", {}, 0),
    ],
)
def test_kills_for_memory_are_counted(machine, membership, files, kills):
    assert host.oom_kills(machine(membership, files)) == kills
