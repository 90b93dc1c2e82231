"""Every private name of TensorFlow that this backend uses.

Where a release lacks one, the function raises, and its caller gives one warning. This module does
not load TensorFlow, so that code for any backend can mark its functions as `unconverted`.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """Keep AutoGraph out of `function`, but unlike `do_not_convert`, not out of what it calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def with_autograph(function: Callable[..., Any]) -> Any:
    """`function`, converted if AutoGraph is on in the graph that is being traced."""
    autograph = sys.modules["tensorflow"].__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def replica_spec(spec: Any) -> Any:
    """The type of one replica's part of a value, which may be distributed."""
    distributed = sys.modules["tensorflow"].distribute.DistributedValues
    return spec._value_specs[0] if issubclass(spec.value_type, distributed) else spec


def captures_of(function: Any) -> Iterable[tuple[Any, Any]]:
    """Each outside tensor that a concrete function uses, with its placeholder inside."""
    return list(function.graph.captures)


def add_control_input(operation: Any, earlier: Any) -> None:
    operation._add_control_input(earlier)


def is_recorded(tensor: Any) -> bool:
    """Whether a tape that is recording now can give this tensor's gradient."""
    return bool(sys.modules["tensorflow.python.eager.record"].should_record_backprop([tensor]))


@contextlib.contextmanager
def hearing_of_operations(listener: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """It gets the type, inputs and outputs of each eager operation on this thread."""
    callbacks = sys.modules["tensorflow.python.framework.op_callbacks"]

    def callback(kind: str, inputs: Any, _: Any, outputs: Any, *args: Any, **kwargs: Any) -> None:
        if (args[1] if args[1:] else kwargs.get("graph")) is None:
            listener(kind, inputs, outputs)

    callbacks.add_op_callback(unconverted(callback))
    try:
        yield
    finally:
        callbacks.remove_op_callback(callback)


def is_scratch(graph: Any) -> bool:
    """Whether Keras made this graph only to work out a layer's shapes."""
    return bool(graph.name.startswith("scratch_graph"))


class LazySummaryWriter:
    """Stands in for the `SummaryWriter` that `opened` gives, which each summary asks for anew."""

    _mesh = None

    def __init__(self, opened: Callable[[], Any]) -> None:
        self._opened = opened

    @property
    def _resource(self) -> Any:
        return self._opened()._resource

    def flush(self) -> Any:
        return self._opened().flush()


def has_summary_writer(other_than: object) -> bool:
    return _summary_state().writer not in (None, other_than)


@contextlib.contextmanager
def default_summary_writer(writer: Any, records: Callable[[], Any], step: int) -> Iterator[None]:
    """Unlike `as_default`, this leaves alone what the user has set, before it or meanwhile."""
    state = _summary_state()
    ours = {
        "writer": writer,
        "step": step,
        "is_recording": lambda: state.writer is not writer or records(),
    }
    for name, value in ours.items():
        if getattr(state, name) is None:
            setattr(state, name, value)
    try:
        yield
    finally:
        for name, value in ours.items():
            if getattr(state, name) is value:
                setattr(state, name, None)


def _summary_state() -> Any:
    return sys.modules["tensorflow.python.ops.summary_ops_v2"]._summary_state


def coordinated_context() -> Any:
    """The eager context, if it has the key-value store of a job of several workers."""
    context = sys.modules["tensorflow.python.eager.context"].context()
    return context if getattr(context, "coordination_service", None) else None


def is_traced_for_xla() -> bool:
    return sys.modules["tensorflow"].__internal__.get_enclosing_xla_context() is not None


def is_traced_for_saving() -> bool:
    """Saving traces each function anew."""
    return bool(sys.modules["tensorflow.python.saved_model.save_context"].in_save_context())


def is_jit_compiled(function: Any) -> bool:
    return bool(function._jit_compile)
