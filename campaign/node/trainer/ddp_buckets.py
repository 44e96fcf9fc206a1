"""Gives a resumed DDP model the gradient buckets that it had.

DDP regroups its buckets after its first step. On three or more ranks a gradient's place in its bucket sets
the order in which the ranks' shares are added, so a resumed run's first step would differ in the last bits.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

log = logging.getLogger(__name__)


class GradientBuckets:
    """The order of the parameters in the buckets of a model's DDP modules. Its calls are collective."""

    def __init__(self, model: Any) -> None:
        self._modules: dict[str, Any] = {
            name: module for name, module in model.named_modules() if _regroups(module)
        }
        self.orders: dict[str, list[str]] = {}

    def capture(self) -> None:
        """Fill in `orders`, between two steps. A module that has not trained yet has no entry."""
        for name, module in self._modules.items():
            if name not in self.orders and _regroup(module):
                names = {parameter: key for key, parameter in module.named_parameters()}
                buckets = module.reducer._get_zeros_like_grad_buckets()
                self.orders[name] = [names[each] for bucket in buckets for each in bucket.parameters()]

    def restore(self, orders: Mapping[str, Sequence[str]]) -> None:
        """Run a backward pass that finishes the gradients in that order, which is what DDP goes by."""
        torch = sys.modules["torch"]
        for name, module in self._modules.items():
            trained = {key: each for key, each in module.named_parameters() if each.requires_grad}
            if set(orders.get(name, ())) != set(trained) or _regroup(module):
                continue
            with torch.enable_grad():
                sums = [trained[key].sum() for key in reversed(orders[name])]
                module.reducer.prepare_for_backward([])
                torch.autograd.backward(sums, [torch.zeros_like(each) for each in sums])
            _regroup(module)
            module.zero_grad()


def _regroups(module: Any) -> bool:
    """Whether it is a DDP module whose buckets matter, change, and can be set in this way."""
    is_ddp = isinstance(module, sys.modules["torch"].nn.parallel.DistributedDataParallel)
    if not is_ddp or module.process_group.size() < 3:
        return False
    if module.find_unused_parameters and not module.static_graph:
        return False
    needs = ("_rebuild_buckets", "_get_zeros_like_grad_buckets", "prepare_for_backward")
    is_sparse = any(getattr(each, "sparse", False) is True for each in module.modules())
    is_settable = all(hasattr(getattr(module, "reducer", None), name) for name in needs)
    if module.static_graph or is_sparse or not is_settable:
        log.warning(
            "This DDP model's buckets cannot be restored, so a resumed run may differ in the last bits."
        )
        return False
    return True


def _regroup(module: Any) -> bool:
    """Do now what the next forward pass would. Returns whether the buckets have their lasting order."""
    if module.reducer._rebuild_buckets():
        module._has_rebuilt_buckets = True
    return bool(module._has_rebuilt_buckets)
