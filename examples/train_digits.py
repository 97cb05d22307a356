"""Train a small convolutional network on scikit-learn's digits: python examples/train_digits.py"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fastnorm as fn
from fastnorm import nn

EPOCHS, BATCH, RATE = 10, 32, 0.05


def network() -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )


def digits() -> list[np.ndarray]:
    """Training images, held-out images, and the labels of each."""
    data = load_digits()
    return train_test_split(np.float32(data.images[:, None] / 16), data.target, random_state=0)


def cross_entropy(logits: fn.Tensor, labels: np.ndarray) -> fn.Tensor:
    shifted = logits - logits.detach().max(1, keepdims=True)
    return (shifted.exp().sum(1).log() - shifted[np.arange(len(labels)), labels]).mean()


def step(model: nn.Module, images: np.ndarray, labels: np.ndarray, rate: float = RATE) -> float:
    """One step of gradient descent. Returns the loss before it."""
    model.zero_grad()
    loss = cross_entropy(model(fn.Tensor(images)), labels)
    loss.backward()
    with fn.no_grad():
        for parameter in model.parameters():
            parameter -= rate * parameter.grad
    return loss.item()


def main() -> float:
    np.random.seed(0)
    model, (images, held_out, labels, answers) = network(), digits()
    for epoch in range(EPOCHS):
        batches = np.array_split(np.random.permutation(len(images)), len(images) // BATCH)
        loss = np.mean([step(model.train(), images[batch], labels[batch]) for batch in batches])
        accuracy = np.mean(model.eval()(held_out).argmax(1) == answers)
        print(f"epoch {epoch + 1:2}: loss {loss:.4f}, held-out accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
