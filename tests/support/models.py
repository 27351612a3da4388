"""Small models that use their weights in every way that `simulate` must follow."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Conv1D(nn.Module):
    """As in GPT-2: a linear layer whose weight is stored transposed."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / 4)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.shape[-1]), self.weight).view(*x.shape[:-1], -1)


class LanguageModel(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(11, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.mlp = nn.Sequential(Conv1D(8, 8), nn.ReLU(inplace=True))
        self.mixer = nn.Parameter(torch.randn(8, 8) / 4)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.reentrant = reentrant

    def body(self, x):
        return self.mlp(self.block(x @ self.mixer))

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.reentrant is None:
            return self.head(self.body(x))
        return self.head(checkpoint(self.body, x, use_reentrant=self.reentrant))


TOKENS = torch.arange(15).view(3, 5) % 11


def loss_of(logits):
    return functional.cross_entropy(logits.flatten(0, 1), TOKENS.roll(1).flatten())


def output_and_gradients(model, call=None):
    model.zero_grad()
    y = (model if call is None else call)(TOKENS)
    loss_of(y).backward()
    return [y.detach(), *(p.grad.clone() for p in model.parameters())]
