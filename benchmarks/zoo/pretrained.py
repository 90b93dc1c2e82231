"""Pretrained networks from the Hugging Face hub."""

from functools import cache

import numpy as np
from torch import nn
from torch.nn import functional as F

from benchmarks.zoo import data

ENCODER, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
TOKENS = 16
# Their heads rest on the first token, and Pythia's last layers have logits of 100,000.
GPT2, PYTHIA = "distilbert/distilgpt2", "EleutherAI/pythia-70m"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class TopicClassifier(nn.Module):
    """MiniLM with its word table frozen, which would otherwise take most of the time."""

    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        self.bert = AutoModel.from_pretrained(ENCODER, add_pooling_layer=False).train()
        self.bert.embeddings.word_embeddings.requires_grad_(False)
        self.head = nn.Linear(self.bert.config.hidden_size, 4)

    def forward(self, tokens):
        return self.head(self.bert(tokens, tokens > 0).last_hidden_state.mean(dim=1))


class DigitClassifier(nn.Module):
    """The first two stages of a ResNet-50."""

    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        whole = AutoModel.from_pretrained(RESNET).train()
        self.stem, self.stages = whole.embedder, nn.Sequential(*whole.encoder.stages[:2])
        self.head = nn.Linear(whole.config.hidden_sizes[1], 10)

    def forward(self, images):
        images = F.interpolate(images, size=32, mode="bilinear").expand(-1, 3, -1, -1)
        return self.head(self.stages(self.stem(images)).mean(dim=(2, 3)))


def pretrained_language_model(name, **arguments):
    """With its word tables frozen, which would otherwise take most of the time."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, **arguments).float().train()
    model.get_input_embeddings().requires_grad_(False)
    model.get_output_embeddings().requires_grad_(False)
    return model


def pretrained_mixture():
    """Its 32 experts a layer are frozen, or Adam's moments would take 10 GB. The routers learn."""
    model = pretrained_language_model(MIXTURE)
    for parameter in model.parameters():
        parameter.requires_grad &= parameter.ndim < 3
    return model


@cache
def next_tokens(name):
    from transformers import AutoTokenizer

    text = " ".join(data.passages()[0])
    tokens = np.array(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
    windows = np.lib.stride_tricks.sliding_window_view(tokens, TOKENS + 1)
    return data.Data(windows[:, :-1], windows[:, 1:])


@cache
def tokenized_passages():
    from transformers import AutoTokenizer

    texts, labels = data.passages()
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=TOKENS)
    return data.Data(np.array(tokens["input_ids"]), labels)
