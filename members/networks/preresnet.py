"""Pre-activation residual networks for small images."""

from torch import Tensor, nn
from torch.nn.functional import relu


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    """Padded, without a bias, and initialised for ReLU."""
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class Block(nn.Module):
    """Two 3×3 convolutions, or a bottleneck of 1×1, 3×3 and 1×1, each after batch norm and ReLU."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.bottleneck = bottleneck
        self.outputs = 4 * width if bottleneck else width
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv(inputs, width, 1) if bottleneck else conv(inputs, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = conv(width, width, 3, stride if bottleneck else 1)
        if bottleneck:
            self.bn3 = nn.BatchNorm2d(width)
            self.conv3 = conv(width, self.outputs, 1)
        same = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if same else conv(inputs, self.outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(relu(self.bn1(x), inplace=True))
        y = self.conv2(relu(self.bn2(y), inplace=True))
        if self.bottleneck:
            y = self.conv3(relu(self.bn3(y), inplace=True))
        return y + self.shortcut(x)


class PreResNet(nn.Module):
    """Three stages of 1, 2 and 4 times `width`. From depth 56 on, the blocks are bottlenecks.

    With `widen` it is a Wide ResNet: the stages are that many times as wide.
    """

    def __init__(
        self, depth: int, shape: tuple[int, int, int], classes: int, widen: int = 1, width: int = 16
    ) -> None:
        super().__init__()
        bottleneck = depth >= 56
        # A Wide ResNet's depth is 6n + 4, not 6n + 2. Rounding down gives n for both.
        blocks = (depth - 2) // (9 if bottleneck else 6)
        self.conv1 = conv(shape[0], width, 3)
        channels, stages = width, []
        for inner, stride in ((width, 1), (2 * width, 2), (4 * width, 2)):
            stage = nn.Sequential()
            for index in range(blocks):
                block = Block(channels, widen * inner, stride if index == 0 else 1, bottleneck)
                channels = block.outputs
                stage.append(block)
            stages.append(stage)
        self.layer1, self.layer2, self.layer3 = stages
        self.bn = nn.BatchNorm2d(channels)
        self.fc = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.conv1(x))))
        return self.fc(relu(self.bn(x), inplace=True).mean(dim=(2, 3)))
