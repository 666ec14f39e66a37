import torch
from torch import nn

from stillhouse.models.flops import count_macs


def test_convolution_and_linear_macs_are_summed():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 6, 5))

    mac_count = count_macs(network, torch.zeros(1, 3, 8, 8))

    assert mac_count == 6 * 6 * 4 * (3 * 3 * 3) + 4 * 6 * 6 * 5


def test_attention_on_a_learned_query_is_counted():
    class AttentionPool(nn.Module):
        def __init__(self):
            super().__init__()
            self.query = nn.Parameter(torch.zeros(1, 1, 1, 8))
            self.projection = nn.Linear(8, 8)

        def forward(self, tokens):
            query = self.projection(self.query.expand(len(tokens), -1, -1, -1))
            return nn.functional.scaled_dot_product_attention(query, tokens, tokens)

    network = AttentionPool()

    mac_count = count_macs(network, torch.zeros(1, 1, 5, 8))

    assert mac_count == 8 * 8 + 2 * 5 * 8
    assert network.query.requires_grad
