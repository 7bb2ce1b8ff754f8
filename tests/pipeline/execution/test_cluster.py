"""The assignment of GPUs to cluster workers. test_faults.py runs a real cluster."""

from contextlib import ExitStack

from pipeline.execution import cluster


def test_workers_on_one_host_acquire_different_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    acquired_devices = []
    with ExitStack() as stack:
        for _ in range(2):
            monkeypatch.setattr(cluster, "_device_lock_files", [])  # the state of a new worker process
            acquired_devices.append(cluster.acquire_device(["cuda:0", "cuda:1"]))
            stack.enter_context(cluster._device_lock_files[0])
    assert acquired_devices == ["cuda:0", "cuda:1"]
