"""The callback through which a followed fit hears of batches, validations and checkpoints."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .fit import FollowedFit


def callback_for(package: ModuleType, fit: FollowedFit) -> Any:
    """Each of Lightning's two packages has a `Callback` class of its own."""

    class CampaignCallback(package.Callback):  # type: ignore[name-defined, misc]
        def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
            fit.before_update(optimizer)

        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
            fit.after_batch(outputs)

        def on_validation_start(self, trainer: Any, module: Any) -> None:
            fit.set_phase("evaluation")

        def on_validation_end(self, trainer: Any, module: Any) -> None:
            fit.set_phase(None)
            fit.report_metrics()

        def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
            fit.saves.add_position(checkpoint)

        def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
            fit.start.read(checkpoint)

        def __reduce__(self) -> Any:
            """A copy of the Trainer, as in a data loader's worker, is not followed."""
            return package.Callback, ()

    return CampaignCallback()
