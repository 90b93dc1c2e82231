"""`watch`, and the `Watcher` that it returns."""

import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from layerboard import lifetime
from layerboard.backends.torch import internals
from layerboard.backends.torch.optimizers import held_by
from layerboard.backends.torch.ranks import current_rank
from layerboard.backends.torch.sampler import Sampler
from layerboard.backends.torch.scalars import is_capturing
from layerboard.model.layers import ROOT
from layerboard.session.callback_owner import CallbackOwner
from layerboard.session.handle import ClosableHandle
from layerboard.session.options import Keywords, Options
from layerboard.session.session import Session
from layerboard.tensors import Scalar, as_step
from layerboard.torch.loop import Loop
from torch import nn
from torch.optim import Optimizer

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NO_STEP_HINT = (
    "No optimizer that holds the model's parameters took a step. If the loop updates them by "
    "hand, call watcher.step() after each update."
)
_FREED_HINT = "The model was freed before it was ever called."
_CALLBACK_ATTRIBUTE = "_on_finding_of_watcher"

_open_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


def watch(
    model: nn.Module | Mapping[str, nn.Module],
    optimizer: Optimizer | None = None,
    *,
    start_step: int = 0,
    **options: "Unpack[Keywords]",
) -> "Watcher":
    """Log every layer of `model` while it trains. The training loop needs no change.

    Args:
        model: The model, with or without wrappers such as DDP or `torch.compile`; or several
            networks by name, as in `{"generator": G, "critic": D}`.
        optimizer: The one whose updates count as steps; by default, the first to update the model.
        start_step: The number of updates already made, when resuming.
        **options: `logdir`, `every`, `include` and the others in docs/options.md.

    Example:
        >>> watcher = watch(model)
        >>> for x, y in batches:
        ...     loss = train_step(x, y)
        ...     watcher.log(loss=loss)
    """
    parsed = Options.parse(options)
    networks = _networks_of(model)
    if (start := as_step(start_step, "start_step")) < 0:
        raise ValueError(f"start_step counts the updates made, so it cannot be {start}")
    leader = None if optimizer is None else _checked(optimizer, networks)
    return Watcher(networks, leader, start, parsed)


class Watcher(ClosableHandle):
    """Made by `watch`. It works until it is closed, its model is freed, or the process ends."""

    def __init__(
        self, networks: dict[str, nn.Module], leader: Optimizer | None, start: int, options: Options
    ) -> None:
        callback = CallbackOwner(options)
        self._callback = weakref.ref(callback)
        self._session = session = Session(callback.weakly_held_in(options), "torch")
        self._loop: Loop | None = None
        if not session.enabled:
            return
        for earlier in list(_open_watchers):
            earlier._end_if_watching(networks)  # noqa: SLF001 - of this very class
        sampler = Sampler(networks, session, current_rank())
        self._inventory, self._observer = sampler.inventory, sampler.observer
        session.start(start, sampler.ranks, sampler.identity())
        self._loop = Loop(session, sampler, start, leader)
        self._thread = threading.current_thread()
        self._is_several = len(networks) > 1
        self._finalizers: list[Any] = []
        self._tie_lifetime_to(networks)
        _open_watchers.add(self)
        lifetime.at_exit(self._end)

    def step(self) -> None:
        """Count an update that was made without an optimizer, or by replaying a CUDA graph."""
        if self._loop:
            self._loop.manual_step()

    def sample(self) -> None:
        """Sample the next step, whatever the schedule. With several processes, call it in all."""
        if self._loop:
            self._session.request_sample(self._loop.updates_made())
            self._loop.check_schedule()

    def flush(self) -> None:
        """Wait until everything logged so far is in the file."""
        if is_capturing():
            return
        if self._loop:
            self._loop.flush()
        super().flush()

    def __reduce__(self) -> tuple[Any, ...]:
        # A model or a checkpoint may hold its watcher, and a copy must log nothing.
        return type(None), ()

    def __repr__(self) -> str:
        return f"<Watcher {'logging' if self._loop else 'that logged'} to {self.logdir}>"

    def _log(self, values: Mapping[str, Scalar], step: int | None) -> None:
        if (loop := self._loop) is None:
            super()._log(values, step)
            return
        if step is None:
            loop.log(values)
        else:
            self._session.log(step, values)
            loop.note_step(step)
        loop.check_schedule()
        self._session.deliver()

    def _latest_step(self) -> int:
        return self._loop.latest_step() if self._loop else self._session.step

    def _close(self, interrupted: bool) -> None:
        self._end(without_other_ranks=interrupted, interrupted=interrupted)

    def _tie_lifetime_to(self, networks: dict[str, nn.Module]) -> None:
        """The finalizers are what keeps a watcher alive when its caller drops it."""
        for finalizer in self._finalizers:
            finalizer.detach()
        self._finalizers = [weakref.finalize(each, self._on_freed) for each in networks.values()]
        for finalizer in self._finalizers:
            finalizer.atexit = False
        # The user's function may refer to the model, and must not be held from outside it.
        if (callback := self._callback()) and callback.functions:
            for network in networks.values():
                vars(network)[_CALLBACK_ATTRIBUTE] = callback

    def _on_freed(self) -> None:
        if (loop := self._loop) is None:
            return
        inventory = self._inventory
        # It may have been a container made just for `watch`, whose contents live on.
        networks = inventory.outermost_alive()
        alive = {id(weight) for each in networks.values() for weight in each.parameters()}
        if self._is_several and loop.updates_made() > loop.start:
            if networks := inventory.networks():
                loop.write_final_weights(with_other_ranks=False)
        elif not all(id(each.tensor) in alive for each in inventory.weights):
            networks = {}
        if networks:
            inventory.set_networks(networks)
            self._tie_lifetime_to(networks)
        else:
            self._end(
                without_other_ranks=True,
                hint=_NO_STEP_HINT if self._observer.saw_call else _FREED_HINT,
            )

    def _end_if_watching(self, networks: dict[str, nn.Module]) -> None:
        if {*map(id, networks.values())} & {*map(id, self._inventory.networks().values())}:
            self._end(interrupted=True)

    def _end(
        self,
        without_other_ranks: bool = False,
        interrupted: bool = False,
        hint: str = _NO_STEP_HINT,
    ) -> None:
        """`without_other_ranks` if they may not be closing, and must not be waited for."""
        loop, self._loop = self._loop, None
        if loop is None:
            self._session.flush()
            return
        _open_watchers.discard(self)
        callback = self._callback()  # held until the last findings are delivered
        self._tie_lifetime_to({})
        for network in self._inventory.networks().values():
            if callback and vars(network).get(_CALLBACK_ATTRIBUTE) is callback:
                del vars(network)[_CALLBACK_ATTRIBUTE]
        loop.stop(with_other_ranks=not without_other_ranks)
        self._session.step = loop.latest_step()
        # The collector may have called us on the very thread that a flush would wait for.
        if not without_other_ranks or threading.current_thread() is self._thread:
            self._session.finish(hint, interrupted=interrupted)


def _networks_of(model: object) -> dict[str, nn.Module]:
    if isinstance(model, nn.Module):
        return {ROOT: internals.unwrap(model)}
    values = list(model.values()) if isinstance(model, Mapping) else []
    if not values or not all(isinstance(each, nn.Module) for each in values):
        raise TypeError(
            f"watch() needs a torch.nn.Module, not {type(model).__name__}. For several networks, "
            "pass a dict of modules, such as {'generator': G, 'critic': D}."
        )
    names = list(model)  # type: ignore[call-overload]
    if not all(isinstance(name, str) and name not in ("", ROOT) for name in names):
        raise TypeError(f"each network needs a name, such as 'generator', but these are {names}")
    return dict(zip(names, map(internals.unwrap, values), strict=True))


def _checked(optimizer: Any, networks: dict[str, nn.Module]) -> Optimizer:
    # Lightning and Accelerate wrap the optimizer that really steps.
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer) and (
        type(optimizer).__module__.partition(".")[0] != "torch"
    ):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}. Options go by keyword, "
            "as in watch(model, logdir='logs/run')."
        )
    weights = (id(weight) for each in networks.values() for weight in each.parameters())
    if held_by(optimizer).isdisjoint(weights):
        raise ValueError(
            "the optimizer holds none of the model's parameters. Pass the one that trains this "
            "model, or none; if it trains copies of them, call watcher.step() after each update."
        )
    return optimizer
