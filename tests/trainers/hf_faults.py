"""Has every Hugging Face Trainer in this process call `inject.py`."""

import inject
from transformers.trainer_callback import DefaultFlowCallback


def on_step_begin(self, args, state, control, model, **kwargs):
    inject.before_step(state.global_step + 1, model)


def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
    inject.poison(state.global_step + 1, model)


DefaultFlowCallback.on_step_begin = on_step_begin
DefaultFlowCallback.on_pre_optimizer_step = on_pre_optimizer_step
