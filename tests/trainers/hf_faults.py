"""Has every Hugging Face Trainer in this process call `inject.py`."""

import inject
from transformers.trainer_callback import DefaultFlowCallback


def on_step_begin(self, args, state, control, model, **kwargs):
    step = state.global_step + 1
    inject.before_step(step, model)
    if step == inject.planned("bad_batch"):
        weight = next(weight for weight in model.parameters() if weight.requires_grad)
        weight.register_hook(lambda gradient: gradient * (float("nan") if state.global_step < step else 1))


DefaultFlowCallback.on_step_begin = on_step_begin
