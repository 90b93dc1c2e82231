"""Pretrained networks from the Hugging Face hub, with a new head."""

from functools import cache

import numpy as np
from torch import nn
from torch.nn import functional as F

from benchmarks.zoo import data

ENCODER, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
TOKENS = 16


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


@cache
def tokenized_passages():
    from transformers import AutoTokenizer

    texts, labels = data.passages()
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=TOKENS)
    return data.Data(np.array(tokens["input_ids"]), labels)
