"""Train a small convolutional network on scikit-learn's digits: python examples/train_digits.py"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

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


def step(model: nn.Module, optimizer: fn.optim.Optimizer, images: np.ndarray, labels: np.ndarray) -> float:
    """One step of gradient descent. Returns the loss before it."""
    optimizer.zero_grad()
    loss = fn.cross_entropy(model(fn.Tensor(images)), labels)
    loss.backward()
    optimizer.step()
    return loss.item()


def main() -> float:
    np.random.seed(0)
    model, (images, held_out, labels, answers) = network(), digits()
    optimizer, steps = fn.optim.SGD(model.parameters(), RATE), len(images) // BATCH
    with tqdm(total=EPOCHS * steps, unit="step", disable=None) as bar:
        for epoch in range(EPOCHS):
            losses = []
            model.train()
            for batch in np.array_split(np.random.permutation(len(images)), steps):
                losses.append(step(model, optimizer, images[batch], labels[batch]))
                bar.update()
            accuracy = np.mean(model.eval()(held_out).argmax(1) == answers)
            bar.write(f"epoch {epoch + 1:2}: loss {np.mean(losses):.4f}, held-out accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
