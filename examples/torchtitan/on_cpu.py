"""Runs `python -m torchtitan.train` on a CPU, with the same arguments. With a GPU, do not use it.

torchtitan 0.4 is written for an accelerator and for torch 2.15. This supplies what a CPU and torch 2.13
lack. It changes nothing in the training loop or in checkpointing.
"""

import runpy
from types import SimpleNamespace

import torch
from torch.distributed import fsdp, pipelining

for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # imported, and used only for MoE
    if not hasattr(pipelining, name):
        setattr(pipelining, name, object)
policy = fsdp.MixedPrecisionPolicy
fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **others: policy(**others)
fully_shard = fsdp.fully_shard


def shard_by_dims(module, *, mesh, dp_mesh_dims=None, **others):
    """torch 2.13 shards plain parameters only if it is given the data-parallel part of the mesh."""
    if dp_mesh_dims:
        mesh = mesh[tuple(name for name in (dp_mesh_dims.replicate, dp_mesh_dims.shard) if name)]
    sharded = fully_shard(module, mesh=mesh, **others)
    for each in module if isinstance(module, list) else [module]:
        each.set_force_sum_reduction_for_comms(True)  # gloo has only the plain sum
    return sharded


fsdp.fully_shard = shard_by_dims

from torchtitan.tools import utils  # noqa: E402


def attention(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, enable_gqa=False):
    """Causal attention within each document. torchtitan's own kernels need a GPU."""
    tokens = torch.arange(len(q_THK))
    document = torch.bucketize(tokens, attention_metadata.cu_seq_q, right=True)
    mask = (document[:, None] == document) & (tokens[:, None] >= tokens)
    heads = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
    attended = torch.nn.functional.scaled_dot_product_attention(
        *heads, mask, scale=scale, enable_gqa=enable_gqa
    )
    return attended.transpose(0, 1)


def do_nothing(*arguments, **keywords):
    pass


utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {"active_bytes.all.peak": 0, "reserved_bytes.all.peak": 0},
    set_device=do_nothing,
    synchronize=do_nothing,
    empty_cache=do_nothing,
    reset_peak_memory_stats=do_nothing,
)

from torchtitan.distributed import utils as distributed  # noqa: E402
from torchtitan.models.common.attention import VarlenInnerAttention  # noqa: E402

distributed.set_pg_timeouts = do_nothing
VarlenInnerAttention.forward = attention

if __name__ == "__main__":
    runpy.run_module("torchtitan.train", run_name="__main__")
