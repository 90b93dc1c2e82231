"""`BoardCallback`."""

import os
import re
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from torch import nn

from layerboard import lifetime
from layerboard.backends.torch.counted_steps import CountedSteps
from layerboard.backends.torch.ranks import TorchRanks, current_rank
from layerboard.session.callback_owner import CallbackOwner
from layerboard.session.handle import Handle
from layerboard.session.options import Keywords, Options
from layerboard.session.session import Session
from layerboard.storage.files import checked_folder, join
from layerboard.tensors import as_scalars
from transformers import TrainerCallback
from transformers.integrations.integration_utils import rewrite_logs

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A resume with other values for these is another run. The rest may change, such as `save_steps`.
_OF_THE_EXPERIMENT = re.compile(
    r"(learning_rate|lr_|warmup_|optim|adam_|weight_decay|max_grad_norm|label_smoothing|neftune_"
    r"|per_device_train_|gradient_accumulation_).*|(data_)?seed"
)


class BoardCallback(TrainerCallback, Handle):  # type: ignore[misc]
    """Logs every layer, and the Trainer's metrics, at the Trainer's own steps.

    Args:
        logdir: The run's folder. By default it is `<output_dir>/runs/layerboard`.
        **options: `every`, `include` and the others in docs/options.md.

    Example:
        >>> Trainer(model, args, callbacks=[BoardCallback()]).train()
    """

    def __init__(self, logdir: Any = None, /, **options: "Unpack[Keywords]") -> None:
        self._given: dict[str, Any] = {"logdir": logdir, **options}
        self._options = Options.parse(self._given)
        self._callbacks = CallbackOwner(self._options)
        self._current: Session | None = None
        self._steps: CountedSteps | None = None
        self._finalizers: list[Any] = []
        lifetime.at_exit(self._end)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session_for(args)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()
        session, model = self._session_for(args), kwargs["model"]
        if not session.enabled:
            return
        arguments, own = args.to_dict(), {**(state.trial_params or {}), **self._options.hparams}
        identifying = {k: v for k, v in arguments.items() if _OF_THE_EXPERIMENT.fullmatch(k)} | own
        if self._options.logdir:  # which several jobs may share
            identifying["output_dir"] = os.path.abspath(args.output_dir)
        # The Trainer logs an update under the count that includes it.
        first_step, rank = state.global_step + 1, args.process_index
        scaler = getattr(kwargs["optimizer"], "scaler", None)
        # peft puts an `Identity` wherever an adapter has no dropout.
        model, omitted = _inside_peft(model), (nn.Identity,) * hasattr(model, "peft_config")
        self._steps = CountedSteps(session, model, first_step, rank, scaler, identifying, omitted)
        session.writer.add_hparams(arguments | own)
        # No callback hears of an exception. Such a run ends when the model or callback is freed.
        self._finalizers = [
            weakref.finalize(each, self._steps.end, 0, True) for each in (self, model)
        ]
        for finalizer in self._finalizers:
            finalizer.atexit = False

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps:
            self._steps.begin_batch(state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps:
            self._steps.end_batch()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        session, step = self._session_for(args), state.global_step
        if not session.enabled:
            return
        tagged: Mapping[str, Any] = rewrite_logs(kwargs["logs"])
        if self._steps is None:
            session.expect(_inside_peft(kwargs["model"]))
        session.open()
        session.log(step, as_scalars({k: v for k, v in tagged.items() if _is_number(v)}))
        for tag, value in tagged.items():
            if isinstance(value, str):
                session.writer.add_text(tag, value, step)
            elif not _is_number(value):
                session.notices.warn(f"{tag!r} is neither a number nor text, and is left out.")
        if self._steps is None:
            session.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end(state.global_step + 1, interrupted=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A search over hyperparameters may send the Trainer to other processes.
        return partial(BoardCallback, **self._given), ()

    @property
    def _session(self) -> Session:  # type: ignore[override]
        return self._session_for(None)

    def _session_for(self, args: Any) -> Session:
        folder = self._options.logdir
        if folder is None and args is not None:
            folder = checked_folder(join(os.fspath(args.output_dir), "runs", "layerboard"))
        if self._current is None or folder not in (None, self._current.options.logdir):
            if folder is None:
                raise RuntimeError(
                    "this BoardCallback has no folder yet. Give it to a Trainer, or pass logdir."
                )
            self._end()
            options = replace(
                self._callbacks.weakly_held_in(self._options), logdir=folder, hparams={}
            )
            ranks = TorchRanks("transformers", args.process_index if args else current_rank())
            self._current = Session(options, "transformers", ranks, origin=1)
            self._current.output.expects_training = True
        return self._current

    def _end(self, next_step: int = 0, interrupted: bool = True) -> None:
        steps, self._steps = self._steps, None
        while self._finalizers:
            self._finalizers.pop().detach()
        if steps:
            steps.end(next_step, interrupted)


def _inside_peft(model: Any) -> Any:
    """The model that peft has adapted, unless a learned prompt lies outside it."""
    config = getattr(model, "active_peft_config", None)
    return model if config is None or config.is_prompt_learning else model.get_base_model()


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,))
