"""`hf_script.py` under DeepSpeed's ZeRO 2 or FSDP 2, with what each needs to run on CPUs."""

import json
import os
import sys

import hf_faults  # noqa: F401
import inject
from accelerate.state import AcceleratorState, DistributedType, PartialState
from hf_tiny import new_trainer, rows


def zero():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled for minutes
    PartialState._prepare_backend = lambda *args: ("gloo", DistributedType.MULTI_CPU)
    config = {
        "zero_optimization": {"stage": 2},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    return {"deepspeed": config, "use_cpu": False, "warmup_steps": 40, "optim": "adamw_torch"}


def fsdp():
    plain_init = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        plain_init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:  # Accelerate takes it up only on accelerators
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = init
    return {"fsdp": True, "fsdp_config": {"version": 2}, "optim": "adamw_torch"}


if step := inject.planned("skip"):
    # In the job's place: ZeRO passes over a NaN gradient by itself, so the job would never order it.
    settings = json.loads(os.environ["CAMPAIGN_TRAINER"])
    os.environ["CAMPAIGN_TRAINER"] = json.dumps(settings | {"skip": [[step, step]]})
trainer = new_trainer(data=rows(64), max_steps=30, **{"zero": zero, "fsdp": fsdp}[sys.argv[1]]())
assert trainer.args.world_size == 2
assert trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
trainer.train()
trainer.save_model("out/final")
