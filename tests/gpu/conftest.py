"""Checks that need an accelerator. CAMPAIGN_TEST_DEVICE=cpu rehearses those that can do without."""

import os

import pytest


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """The kind of device: "cuda", "xpu", or what CAMPAIGN_TEST_DEVICE names."""
    torch = pytest.importorskip("torch")
    present = (kind for kind in ("cuda", "xpu") if torch.get_device_module(kind).is_available())
    kind = os.environ.get("CAMPAIGN_TEST_DEVICE") or next(present, None)
    if kind is None:
        pytest.skip(f"torch {torch.__version__} finds no CUDA or XPU device")
    monkeypatch.setenv("CAMPAIGN_DEVICE", kind)
    return kind


@pytest.fixture
def ranks(device):
    """Two where there are two devices, so that the device's own collectives run."""
    import torch

    return 2 if device == "cpu" else min(2, torch.get_device_module(device).device_count())
