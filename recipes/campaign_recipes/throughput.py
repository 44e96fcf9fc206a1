"""Tokens a second, and the share of the hardware's arithmetic that they use (MFU)."""

import math
import time
from typing import Any

import torch
from torch import nn

from campaign_recipes.model.policy import Policy

# The makers' dense bf16 figures in TFLOP/s, by a part of the device's name. The first match counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class Throughput:
    """Counts a model's operations as the PaLM paper does. Recomputing and sampling count as time only."""

    def __init__(self, policy: Policy, peak_tflops: float | None) -> None:
        model, layout = policy.model, policy.layout
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        experts = max(getattr(config, key, None) or 1 for key in _EXPERT_COUNTS)
        active = min(1, (getattr(config, "num_experts_per_tok", None) or experts) / experts)
        self._per_target = _operations(head.weight)
        self._per_token = sum(
            _operations(parameter) * (active if ".experts." in f"{prefix}." else 1)
            for prefix, module in model.named_modules()
            if module is not head and not isinstance(module, nn.Embedding)
            for parameter in module.parameters(recurse=False)
            if parameter.ndim > 1
        )
        heads = getattr(config, "num_attention_heads", None) or 0
        width = heads * (getattr(config, "head_dim", None) or 0) or (config.hidden_size if heads else 0)
        self._per_pair = 12 * getattr(config, "num_hidden_layers", 0) * width
        peak, source = (peak_tflops, "peak_tflops") if peak_tflops else _peak(layout.device, policy.dtype)
        self._peak = peak * 1e12 * layout.world_size
        self.basis = f"mfu is of {peak:.3g} TFLOP/s a rank, from {source}"

    def operations(self, tokens: float, targets: float, pairs: float) -> float:
        """Of one update. `pairs` is the sum of the squares of its sequences' lengths."""
        return float(self._per_token * tokens + self._per_target * targets + self._per_pair * pairs)

    def rates(self, tokens: float, operations: float, seconds: float) -> dict[str, float]:
        return {"tokens_per_second": tokens / seconds, "mfu": operations / seconds / self._peak}


def _operations(matrix: Any) -> int:
    """For one token: a product forward, one for the input's gradient, and one for its own unless frozen."""
    return int(matrix.numel()) * (6 if matrix.requires_grad else 4)


def _peak(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype == torch.bfloat16 else ""
    if known := next((peak for part, peak in _PEAKS.items() if part in name), None):
        return known, f"the data sheet of the {name}"
    side, fastest = 512 if device.type == "cpu" else 4096, math.inf
    matrix = torch.linspace(-1, 1, side * side, device=device).view(side, side).to(dtype)
    for _ in range(5):
        start, cpu_start = time.perf_counter(), time.process_time()
        (matrix @ matrix)[0, 0].item()  # waits for the device
        fastest = min(fastest, time.perf_counter() - start)
        if device.type == "cpu":  # other programs' turns on the cores do not lower their peak
            fastest = min(fastest, (time.process_time() - cpu_start) / torch.get_num_threads() or math.inf)
    return 2 * side**3 / fastest / 1e12, "timing a matrix product (see peak_tflops)"
