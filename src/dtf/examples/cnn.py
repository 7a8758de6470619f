"""A convolutional network on MNIST, sharded: dtf launch python -m dtf.examples.cnn"""

from torch import nn

from dtf.examples import classify


def cnn() -> nn.Module:
    """Two convolutional stages, and a classifier with one hidden layer."""

    def stage(in_channels: int, out_channels: int) -> nn.Module:
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(out_channels), nn.ReLU())

    head = nn.Sequential(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), stage(1, 16), stage(16, 32), head)


if __name__ == "__main__":
    classify.train(cnn, __doc__, steps=1500, lr=4e-3)
