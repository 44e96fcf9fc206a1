"""Times a matrix product and an all-reduce, and checks their results. For pair tests and `campaign doctor`.

Each figure is the best of several runs, since noise only ever slows one down.
"""

import math
import os
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

PRODUCT_RUNS = 10
PRODUCT_SECONDS = 0.3  # at the least, since ten quick runs can all fall into one disturbance
ALL_REDUCE_RUNS = 3
LONG_ENOUGH_SECONDS = 0.25  # an all-reduce that takes so long is not made larger, so a slow link ends in time
SMALLEST_BYTES = 64 << 10
LARGEST_BYTES = {"cpu": 16 << 20, "accelerator": 256 << 20}


class ProductReading(NamedTuple):
    flops: float
    wrong_on: str  # the device whose result was wrong, or empty


class AllReduceReading(NamedTuple):
    bandwidth: float  # bytes a second, as "bus bandwidth", which does not depend on the number of ranks
    payload: int  # bytes that each rank contributed, over all runs


def measure_products(own: torch.device) -> ProductReading:
    """On the rank's device, and on its share of those that no rank of the node has. The slowest counts."""
    devices = [own]
    if own.index is not None:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        count = torch.get_device_module(own.type).device_count()
        devices += [torch.device(own.type, index) for index in range(own.index + ranks, count, ranks)]
    readings = [_measure_product(device) for device in devices]
    wrong_on = ", ".join(reading.wrong_on for reading in readings if reading.wrong_on)
    return ProductReading(min(reading.flops for reading in readings), wrong_on)


def _measure_product(device: torch.device) -> ProductReading:
    """The entries are small whole numbers, so the product is exact in any order of summation."""
    on_accelerator = device.type in ("cuda", "xpu")
    size = 4096 if on_accelerator else 384
    generator = torch.Generator().manual_seed(0)
    dense = torch.randint(-8, 9, (2, size, size), generator=generator, dtype=torch.int8)
    flops, right = _time_product(dense, device, torch.float32)
    if on_accelerator:  # most entries are zero here, since bfloat16 holds whole numbers only up to 256
        flops, right_in_half = _time_product(dense.div(7, rounding_mode="trunc"), device, torch.bfloat16)
        right = right and right_in_half
    return ProductReading(flops, "" if right else str(device))


def _time_product(factors: torch.Tensor, device: torch.device, dtype: torch.dtype) -> tuple[float, bool]:
    left, right = factors.to(device, dtype)
    first, best, repeats = torch.matmul(left, right), math.inf, True
    runs, until = 0, time.perf_counter() + PRODUCT_SECONDS
    while (began := time.perf_counter()) < until or runs < PRODUCT_RUNS:
        product, runs = torch.matmul(left, right), runs + 1
        product[0, 0].item()  # waits for the device
        best = min(best, time.perf_counter() - began)
        repeats = repeats and torch.equal(product, first)
    return 2 * len(left) ** 3 / best, repeats and _is_product(first.cpu(), *factors)


def _is_product(product: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> bool:
    """Freivalds' check: both sides times a vector, on the CPU. One wrong entry always shows."""
    vector = torch.randint(1, 1000, (len(left),), generator=torch.Generator().manual_seed(1)).double()
    return torch.equal(product.double().mv(vector), left.double().mv(right.double().mv(vector)))


def measure_all_reduce(device: torch.device) -> AllReduceReading:
    """Over the default group, with ever larger tensors. Raises ArithmeticError if a sum is wrong."""
    ranks, largest = dist.get_world_size(), LARGEST_BYTES["cpu" if device.type == "cpu" else "accelerator"]
    size, seconds, bandwidth, payload = SMALLEST_BYTES, 0.0, 0.0, 0
    while size <= largest and seconds < LONG_ENOUGH_SECONDS:
        times = torch.tensor([_time_all_reduce(size, device) for _ in range(ALL_REDUCE_RUNS)], device=device)
        dist.all_reduce(times, dist.ReduceOp.MAX)  # so that all ranks stop at the same size
        seconds = times.min().item()
        bandwidth = max(bandwidth, 2 * (ranks - 1) / ranks * size / seconds)
        size, payload = 4 * size, payload + ALL_REDUCE_RUNS * size
    return AllReduceReading(bandwidth, payload)


def _time_all_reduce(size: int, device: torch.device) -> float:
    shares = [rank % 7 + 1 for rank in range(dist.get_world_size())]
    values = torch.full((size // 4,), float(shares[dist.get_rank()]), dtype=torch.float32, device=device)
    together = torch.zeros(1, device=device)
    dist.all_reduce(together)
    together.item()
    began = time.perf_counter()
    dist.all_reduce(values)
    values[0].item()
    seconds = time.perf_counter() - began
    if not bool((values == sum(shares)).all()):
        raise ArithmeticError(f"an all-reduce of {size} bytes gave a wrong sum on {device}")
    return seconds
