"""Jobs in which one rank could issue a collective that another does not. Four processes run the
pipeline, and two the rest."""

import contextlib
import os
import pickle
import sys
import types
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

from layerboard.backends.torch import ranks
from tests.torch.helpers import array, watching
from tests.torch.two_ranks import RANK, replaced, warnings_of


def gather(x):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
    return sum(parts)


@torch.library.custom_op("tests::gather", mutates_args=())
def custom_operator(x: torch.Tensor) -> torch.Tensor:
    return gather(x)


@torch.library.custom_op("tests::double", mutates_args=())
def silent_operator(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def reduce(x, group=None):
    dist.all_reduce(x := x.clone(), group=group)
    return x


def caught(x):
    with contextlib.suppress(Exception):
        x = gather(x)
    return x


def objects(x):
    dist.all_gather_object(parts := [None, None], x.tolist())
    return torch.tensor(parts).sum(0)


def exchange(x):
    other = torch.empty_like(x)
    calls = [dist.P2POp(dist.isend, x, 1 - RANK), dist.P2POp(dist.irecv, other, 1 - RANK)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    return other


def coalesced(x):
    with dist._coalescing_manager():
        dist.all_reduce(x := x.clone())
    return x


def barrier(x):
    dist.barrier()
    return x


COLLECTIVES = {
    **{e.__name__: e for e in (gather, reduce, caught, objects, exchange, coalesced, barrier)},
    "custom_operator": custom_operator,
    "functional": lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 0,
    "new_group": lambda x: reduce(x, dist.new_group()),
    "dtensor": lambda x: DTensor.from_local(x, MESH, [Partial()]).full_tensor(),
}


class Talker(nn.Module):
    def __init__(self, talk):
        super().__init__()
        self.before, self.after = nn.Linear(4, 4), nn.Linear(4, 2)
        self.talk = torch.compiler.disable(lambda x: talk(x))

    def forward(self, x):
        hidden = self.before(x)
        return self.after(hidden + self.talk(hidden.detach()))


def train(model, name, before_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    with watching(model, logdir=name) if name else contextlib.nullcontext():
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            before_step()
            optimizer.step()


def train_talker(talk, name, weights):
    torch.manual_seed(RANK)
    model = Talker(talk)
    train(torch.compile(model, backend="eager"), name)
    weights.append([array(each) for each in model.parameters()])


def train_with_partial_sum(name, on_ranks):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    model.gain = nn.Parameter(DTensor.from_local(torch.ones(3), MESH, [Replicate()]))

    def set_gradient():
        if RANK in on_ranks:
            model.gain.grad = DTensor.from_local(torch.arange(3.0) + RANK, MESH, [Partial()])

    # An optimizer of torch's own would redistribute the gradient itself.
    with replaced(sys.modules["torch.optim.sgd"], "sgd", lambda *_, **__: None):
        train(model, name, set_gradient)


def pipeline():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    torch.manual_seed(0)
    stage = nn.Sequential()
    stage.add_module(f"stage_{RANK // 2}", nn.Linear(4, 4))
    with replaced(ranks, "PATIENCE_SECONDS", 120.0):
        return warnings_of(partial(train, fully_shard(stage, mesh=mesh["data"]), "pipeline"))


def two_ranks():
    results = {}
    for name, talk in {**COLLECTIVES, "silent": silent_operator}.items():
        torch.compiler.reset()
        train_talker(talk, None, weights := [])
        results[name] = warnings_of(partial(train_talker, talk, name, weights)), weights
    for name, on_ranks in {"partial": (0, 1), "partial_on_0": (0,), "partial_on_1": (1,)}.items():
        results[name] = warnings_of(partial(train_with_partial_sum, name, on_ranks))
    sys.modules["horovod"] = types.ModuleType("horovod")
    results["horovod"] = warnings_of(partial(train_talker, abs, "horovod", []))
    return results


if __name__ == "__main__":
    size = int(os.environ["WORLD_SIZE"])
    store = f"file://{Path('store').absolute()}"
    dist.init_process_group("gloo", store, rank=RANK, world_size=size)
    MESH = init_device_mesh("cpu", (size,))
    Path(f"results_{RANK}").write_bytes(pickle.dumps(pipeline() if size == 4 else two_ranks()))
    dist.barrier()
    dist.destroy_process_group()
