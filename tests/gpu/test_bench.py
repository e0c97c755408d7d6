"""`lowp bench --gpu` beside cuBLAS. torch's CPU build stands in for its CUDA one."""

import json

import pytest

from lowp import _cli
from lowp._cli import bench_gpu
from lowp.gpu import _timing

pytestmark = pytest.mark.usefixtures("device")


def test_timing_reports_each_phase(device):
    report = _timing.time_product(2, 3, 5, "int8")
    assert report.pop("adapter") == str(device.adapter)
    assert list(report) == ["upload", "compute", "layer", "download"]
    assert min(report.values()) > 0


def test_cublas_is_shown_where_torch_has_it(monkeypatch, capsys):
    torch = pytest.importorskip("torch")
    seconds = dict.fromkeys(["upload", "compute", "layer", "download"], 1e-9)
    monkeypatch.setattr(_timing, "time_product", lambda *_: {"adapter": "NVIDIA H100 on cuda (GPU)", **seconds})
    monkeypatch.setattr(_timing, "best_seconds", lambda action, wait: (action(), wait(), 2e-9)[-1])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    assert _cli.main(["bench", "--gpu", "2x3x5"]) == 0
    header, *rows = capsys.readouterr().out.splitlines()[2:6]
    assert header.split()[2:6] == ["matmul", "layer", "cuBLAS", "ratio"]
    assert [row.split()[2:6] for row in rows] == [["60.0", "60.0", "30.0", "2.00"]] * 3
    assert torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction

    monkeypatch.setattr(torch.version, "cuda", None)  # as with ROCm
    _cli.main(["bench", "--gpu", "2x3x5", "--json"])
    assert [row["cublas_gops"] for row in json.loads(capsys.readouterr().out)["shapes"]] == [None] * 3
    assert bench_gpu._torch_with_cublas("AMD Radeon on vulkan (discrete GPU)") is None
