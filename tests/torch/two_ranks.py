"""The set-ups that test_distributed.py checks. Two processes run this, and train each in turn."""

import contextlib
import os
import pickle
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from layerboard.backends.torch import ranks
from layerboard.backends.torch.meter import Meter
from tests.support.problem import Problem
from tests.torch.helpers import array, problem_batch, problem_model, problem_optimizer, watching

RANK = int(os.environ["RANK"])
STEPS = 3


def ddp(model):
    return DistributedDataParallel(model)


def compiled_ddp(model):
    return torch.compile(ddp(model), backend="aot_eager")


def fsdp(model):
    for layer in model.children():
        fully_shard(layer)
    return fully_shard(model)


def tensor_parallel(model):
    plan = {"hidden": ColwiseParallel(), "output": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def fit(wrap, name=None, problem=None, model=None, clip=None, **options):
    """Returns this rank's final weights. The run is watched, before wrapping, if it has a name."""
    model = model or problem_model(problem)
    with watching(model, logdir=name, **options) if name else contextlib.nullcontext():
        wrapped = wrap(model)
        optimizer = problem_optimizer(model, problem, foreach=False)
        for step in range(STEPS):
            x, y = problem_batch(step, problem)
            if wrap is not tensor_parallel:
                x, y = x.chunk(2)[RANK], y.chunk(2)[RANK]
            optimizer.zero_grad()
            nn.functional.mse_loss(wrapped(x), y).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return [array(p.to_local() if isinstance(p, DTensor) else p) for p in model.parameters()]


@contextlib.contextmanager
def replaced(owner, name, replacement):
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def count_our_collectives(depth):
    """FSDP's own are all-gathers and reduce-scatters."""
    calls, all_reduce, to_host = [], dist.all_reduce, torch.Tensor.cpu

    def read_back(tensor):
        assert tensor._use_count() == 1, "gloo's thread could be the one to free it, at exit"
        return to_host(tensor)

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)), nn.Linear(4, 3))
    with (
        replaced(dist, "all_reduce", lambda *args: calls.append(all_reduce(*args))),
        replaced(DTensor, "full_tensor", None),
        replaced(torch.Tensor, "cpu", read_back),
    ):
        fit(fsdp, f"depth_{depth}", model=model, ignore="vanishing-gradients")
    return len(calls)


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if "layerboard" in str(each.message)]


def fail_on_the_second_rank():
    count = Meter.count

    def faulty(self, tensor, *body):
        if RANK == 1 and tensor.shape == (4, 4):
            raise MemoryError("planted")
        return count(self, tensor, *body)

    with replaced(Meter, "count", faulty):
        fit(fsdp, "one_rank_fails", strict=False)


def watch_on_the_first_rank_only():
    model = nn.Sequential(nn.Linear(4, 3))
    with replaced(ranks, "PATIENCE_SECONDS", 0.5):
        fit(fsdp, "fsdp_alone" if RANK == 0 else None, model=model)


def stop_on_a_finding():
    def stop(finding):
        raise LookupError(finding.rule)

    try:
        fit(ddp, "stopped", Problem(poisoned_step=1), on_finding=stop)
    except (LookupError, RuntimeError) as error:
        return repr(error)


def follow_up(wrap):
    """A layer dies at step 90. Only rank 0 can know."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    with watching(model, logdir=f"follow_up_{wrap.__name__}", every=None, budget=None):
        wrapped = wrap(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(151):
            if step == 90:
                nn.init.constant_(model[0].bias, -100)
            optimizer.zero_grad()
            wrapped(torch.randn(32, 4)).square().mean().backward()
            optimizer.step()


def spike(wrap, name, **options):
    """Rank 0 alone has a bad batch at step 72, and rank 1 at step 90."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    with watching(model, logdir=f"spike_{name}", every=None, budget=None, **options):
        wrapped = wrap(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(99):
            optimizer.zero_grad()
            loss = wrapped(torch.randn(64, 4)).square().mean()
            (loss + 50 * (step == (72, 90)[RANK])).backward()
            optimizer.step()


def spikes():
    spike(ddp, "ddp")
    spike(fsdp, "fsdp")
    spike(ddp, "on_finding", on_finding=print)


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 3)

    def forward(self, x):
        x = self.project(x)[None]
        return nn.functional.scaled_dot_product_attention(x, x, x)[0]


def close_after_the_group_is_gone():
    """As happens at exit, in a script that never closes its watcher."""
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 3))
    with watching(model, logdir="closed_late"):
        fit(fsdp, model=model)
        dist.barrier()
        dist.destroy_process_group()


def main():
    dist.init_process_group("gloo", f"file://{Path('store').absolute()}", rank=RANK, world_size=2)
    results = {}
    for wrap in (ddp, compiled_ddp, fsdp, tensor_parallel):
        results[wrap.__name__] = fit(wrap), fit(wrap, wrap.__name__)
    noisy = Problem(noisy=True)
    for wrap in (ddp, fsdp):
        name = f"noisy_{wrap.__name__}"
        results[name] = (
            fit(wrap, problem=noisy),
            fit(wrap, name, noisy, ignore="updates-too-large", kinds="all"),
        )
        fit(wrap, f"clipped_{wrap.__name__}", clip=0.01)
        fit(wrap, f"unsampled_{wrap.__name__}", clip=1e6, every=100)
    fit(fsdp, "fsdp_attention", model=nn.Sequential(Mixing()))
    results["collectives"] = count_our_collectives(1), count_our_collectives(10)
    results["one_rank_fails"] = warnings_of(fail_on_the_second_rank)
    warnings_of(lambda: results.update(stopped=stop_on_a_finding()))
    warnings_of(lambda: [follow_up(ddp), follow_up(fsdp)])
    results["spikes"] = warnings_of(spikes)
    results["fsdp_alone"] = warnings_of(watch_on_the_first_rank_only)
    fit(ddp, "ddp_alone" if RANK == 0 else None)
    results["closed_late"] = warnings_of(close_after_the_group_is_gone)
    Path(f"results_{RANK}").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main()
