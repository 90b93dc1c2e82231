"""Small language models from Hugging Face's classes, and mixtures of experts."""

import torch
from torch import nn

from benchmarks.zoo.data import CHARACTERS, CONTEXT
from benchmarks.zoo.torch_models import Transformer
from benchmarks.zoo.torch_training import usual_loss

BALANCE = 0.02


def language_model(kind, **arguments):
    import transformers

    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": CHARACTERS, "max_position_embeddings": CONTEXT}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | arguments)
    return transformers.AutoModelForCausalLM.from_config(config)


def mixtral(favoured=0, **arguments):
    """Its eight experts share stacked parameters. The last router prefers `favoured` of them."""
    sizes = {"intermediate_size": 32, "num_key_value_heads": 2, "output_router_logits": True}
    model = language_model("mixtral", **sizes | arguments)
    if favoured:
        model.model.layers[-1].mlp.gate.register_forward_hook(
            lambda _, __, output: (*output[:-1], output[-1] % favoured)
        )
    return model


def language_loss(output, target):
    balance = getattr(output, "aux_loss", None)
    return usual_loss(output.logits, target) + (0 if balance is None else BALANCE * balance)


class Mixture(nn.Module):
    """A list of experts. With `favoured`, its router starts with a bias for so many of them."""

    def __init__(self, width=32, experts=8, chosen=2, favoured=0):
        super().__init__()
        self.router, self.chosen = nn.Linear(width, experts), chosen
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
            for _ in range(experts)
        )
        with torch.no_grad():
            self.router.bias[:favoured] += 12

    def forward(self, x):
        tokens = x.flatten(0, -2)
        weights, chosen = self.router(tokens).softmax(-1).topk(self.chosen)
        output = tokens.clone()
        for at, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == at)
            if len(rows):
                output.index_add_(0, rows, weights[rows, ranks, None] * expert(tokens[rows]))
        return output.view_as(x)


def with_mixture(**arguments):
    """A transformer with a mixture as `blocks.2`."""
    model = Transformer()
    model.blocks.append(Mixture(**arguments))
    return model
