"""A small GPT and its training step, written once for the layers of either library."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

VOCABULARY, WIDTH, HEADS, BLOCKS, CONTEXT = 1024, 192, 6, 4, 128
# A tensor of either library.
Tensor = TypeVar("Tensor")


def network(nn: ModuleType) -> Any:
    """It takes token ids, their positions and a causal mask, and gives the logits of all tokens as rows."""

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm = nn.LayerNorm(WIDTH)
            self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
            self.mlp = nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
            )

        def forward(self, x: Tensor, mask: Tensor) -> Tensor:
            y = self.norm(x)
            x = x + self.attention(y, y, y, need_weights=False, attn_mask=mask, is_causal=True)[0]
            return x + self.mlp(x)

    class GPT(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
            self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
            self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

        def forward(self, ids: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
            x = self.tokens(ids) + self.positions(positions)
            for block in self.blocks:
                x = block(x, mask)
            return self.head(x).reshape(-1, VOCABULARY)

    return GPT()


def training_step(
    library: ModuleType, model: Any, rate: float, labels: Tensor, *inputs: Tensor
) -> Callable[[], float]:
    """`library` is fastnorm or torch."""
    optimizer, criterion = library.optim.AdamW(model.parameters(), rate), library.nn.CrossEntropyLoss()

    def step() -> float:
        optimizer.zero_grad()
        loss = criterion(model(*inputs), labels)
        loss.backward()
        library.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step
