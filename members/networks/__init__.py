"""Networks by name: built in, torchvision's, timm's, Hugging Face's, or the user's own."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from members.data.preprocessing.images import ImageFormat
from members.errors import InputError, first_line
from members.files import Tensors
from members.networks.preresnet import PreResNet
from members.networks.small import cnn, mlp, vgg16
from members.networks.tabular import Scaling, tabular
from members.nn.models import check_sized, cpu_copy, evaluating, lazy_names, parameters_of, state_of
from members.nn.precision import widen_pretrained
from members.posteriors.base import Base
from members.seeds import seeded
from members.usercode import Code, check_params, is_user_defined

# Channels, height and width for images; the number of features for a table.
Shape = tuple[int, ...]

TABULAR = "tabular"
# A network's arguments that are named in `LARGEST` can be set by `model.params`.
BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    **{f"preresnet{depth}": partial(PreResNet, depth) for depth in (8, 20, 56, 110, 164)},
    "cnn": cnn,
    "mlp": mlp,
    TABULAR: tabular,
    "vgg16": vgg16,
    "wideresnet28_10": partial(PreResNet, 28, widen=10),
}
LARGEST = {"width": 8192, "depth": 100}
# Built in by way of torchvision's network of that name, with a stem for small images.
ADAPTED = {
    "mobilenetv2": "mobilenet_v2",
    "densenet161": "densenet161",
    "resnet50": "resnet50",
    "resnet152": "resnet152",
}
# The second spelling of timm is that of its pages on the Hugging Face Hub.
LIBRARIES = {"torchvision:": "vision", "timm:": "hub", "timm/": "hub"}
HUGGING_FACE = "hf:"
# Smaller tensors are cheap to initialise, and often have the shape of a head or an adapter.
LEAST_SKIPPED = 2**14
_RANDOM_FILLS = ("normal_", "uniform_", "kaiming_uniform_")


def is_hugging_face(name: str) -> bool:
    return name.startswith(HUGGING_FACE) and len(name) > len(HUGGING_FACE)


def check_name(name: str) -> str:
    library, inner = _library(name)
    if library:
        library.check_name(inner)
    elif name not in BUILT_IN and not (is_user_defined(name) or is_hugging_face(name)):
        if ".py" in name:
            raise InputError(f"your own network is named as file.py:function; got '{name}'")
        raise InputError(
            f"'{name}' is not a network; choose from {', '.join([*BUILT_IN, *ADAPTED])}, "
            "torchvision:NAME, timm:NAME, hf:NAME, file.py:function or module:function"
        )
    return name


def is_pretrained(name: str, asked: bool | None) -> bool:
    """Return `asked`, or by default True for hf and timm names, and torchvision's with a tag."""
    if is_hugging_face(name):
        return asked is not False
    if asked and not _library(name)[0]:
        raise InputError(f"{name} has no published weights; those of torchvision, timm and hf do")
    usual = name.startswith(("timm:", "timm/")) or (name.startswith("torchvision:") and "." in name)
    return usual and not is_user_defined(name) if asked is None else asked


def published_format(name: str) -> ImageFormat:
    """The preprocessing that a pretrained network's publisher tests it with."""
    library, inner = _library(name)
    return library.published_format(inner)


@dataclass(frozen=True)
class Network:
    """A recipe for building a network on any machine. `shape` is that of one input, if any.

    `pretrained` builds the architecture that published weights need, without loading them.
    `scaling` is that of `tabular`'s features. `params` are more arguments for its function.
    """

    name: str
    shape: Shape | None
    outputs: int
    small_stem: bool = False
    pretrained: bool = False
    code: Code | None = None
    scaling: Scaling = field(default=(), kw_only=True)
    params: Mapping[str, Any] | None = field(default=None, kw_only=True)

    @property
    def channels_last(self) -> bool:
        """Whether to use that layout. Users' networks often call `view`, which fails in it."""
        return not self.code and len(self.shape or ()) == 3

    @property
    def takes_floats(self) -> bool:
        """Whether its input is known to be one float32 tensor. A user's may take anything."""
        return not self.code

    def build(
        self,
        seed: int = 0,
        member: int = 0,
        device: torch.device | str = "cpu",
        base: Base | None = None,
    ) -> nn.Module:
        """Build the network. Its weights are drawn on the CPU, so every device gets the same.

        The weights in `base` replace the drawn ones. Unless the network is the user's, which might
        change them, all networks on a device share one copy.
        """
        base = base or Base()
        shared = {} if self.code else base.tensors
        with seeded(seed, "import", member):
            make = self._maker()
        with seeded(seed, "weights", member):
            model = built_for(make, {name: tensor.shape for name, tensor in shared.items()})
            if isinstance(model, nn.Module) and lazy_names(model):
                self._size_lazy_layers(model)
        if not isinstance(model, nn.Module) or not parameters_of(model):
            raise InputError(
                f"{self.name} must return an nn.Module with parameters; got {model!r:.60}"
            )
        widen_pretrained(model)
        for module in model.modules():
            if hasattr(module, "attention_bias_cache"):
                module.register_forward_pre_hook(_forget_biases)
        layout = torch.channels_last if self.channels_last else torch.preserve_format
        if shared:
            base.share_with(model, torch.device(device))
        model.to(device, memory_format=layout)  # type: ignore[call-overload]
        base.load_into(model)
        return model

    def head(self, model: nn.Module) -> list[str]:
        """Name the tensors of a built model whose shapes follow the number of outputs."""
        wider = state_of(replace(self, outputs=self.outputs + 1).build())
        return [name for name, one in state_of(model).items() if one.shape != wider[name].shape]

    def published_trunk(self) -> Tensors:
        """Download the published weights, and give all but the head's."""
        library, inner = _library(self.name)
        try:
            with seeded("download"):
                published = library.published_weights(inner)
        except Exception as error:  # Each hub's client has errors of its own.
            raise InputError(
                f"the weights of {self.name} could not be fetched ({first_line(error)})"
            ) from error
        ours = state_of(model := self.build())
        trunk = ours.keys() - self.head(model)
        for name in sorted(trunk):
            if name not in published or published[name].shape != ours[name].shape:
                raise InputError(
                    f"the published '{name}' does not fit {self.name} on inputs shaped "
                    f"{list(self.shape or ())}; it needs its publisher's channels and size"
                )
        return cpu_copy({name: published[name] for name in trunk})

    def check_params(self) -> None:
        """Refuse `params` that a network does not take, unless it is the user's."""
        if self.code or not self.params:
            return
        takes = inspect.signature(BUILT_IN[self.name]).parameters if self.name in BUILT_IN else ()
        possible = [name for name in LARGEST if name in takes]
        check_params(self.params, possible, self.name, "model.params")
        for name, value in self.params.items():
            if type(value) is not int or not 1 <= value <= LARGEST[name]:
                raise InputError(
                    f"model.params: {name} should be a whole number from 1 to {LARGEST[name]:,}; "
                    f"got {value!r:.60}"
                )

    def _size_lazy_layers(self, model: nn.Module) -> None:
        if not self.shape:
            raise InputError(
                f"{self.name} has lazy layers, and its input is not one tensor: run the network "
                "once inside the function"
            )
        with evaluating(model):
            try:
                model(torch.zeros(2, *self.shape))
            except RuntimeError:
                if not any(isinstance(one, nn.Embedding) for one in model.modules()):
                    raise
                model(torch.zeros(2, *self.shape, dtype=torch.int64))
        check_sized(model)

    def _maker(self) -> Callable[[], nn.Module]:
        shape, params = self.shape, self.params or {}
        if self.code:
            offered: dict[str, Any] = {"num_classes": self.outputs}
            offered |= {"in_channels": shape[0], "input_shape": shape} if shape else {}
            return partial(self.code.load(params, "model.params"), **offered)
        if self.name == TABULAR:
            if not shape or len(shape) != 1:
                raise InputError(f"{TABULAR} takes a table, or rows of numbers; these are neither")
            return partial(tabular, shape, self.outputs, self.scaling, **params)
        if not shape or (len(shape) != 3 and self.name != "mlp"):
            wanted = "a tensor of features" if self.name == "mlp" else "images"
            other = "mlp or your own network" if shape else "your own network"
            raise InputError(f"{self.name} takes {wanted}, which these inputs are not; use {other}")
        library, inner = _library(self.name)
        if not library:
            return partial(BUILT_IN[self.name], shape, self.outputs, **params)
        # Of the networks named as torchvision's own, only ResNets get the small stem.
        stem = self.small_stem and (self.name in ADAPTED or "resne" in inner)
        return partial(library.classifier, inner, shape, self.outputs, stem, self.pretrained)


def built_for(make: Callable[[], nn.Module], shapes: Mapping[str, torch.Size]) -> nn.Module:
    """Call `make`, but draw no random numbers for the large weights that `shapes` names.

    They are left at zero, for stored weights to replace. While `make` runs they can be told only by
    their shapes, so if another tensor was zeroed too, `make` is called again in the usual way.
    """
    if not (large := {shape for shape in shapes.values() if shape.numel() >= LEAST_SKIPPED}):
        return make()
    with _ZerosForRandom(large) as mode:
        model = make()
    others = [weight for name, weight in parameters_of(model).items() if name not in shapes]
    needed = {tensor.data_ptr() for tensor in (*others, *model.buffers())}
    return make() if any(tensor.data_ptr() in needed for tensor in mode.zeroed) else model


class _ZerosForRandom(TorchFunctionMode):
    """Turns random fills into zeros. Unlike transformers' own switch, it affects one thread."""

    def __init__(self, shapes: set[torch.Size]) -> None:
        super().__init__()
        self._shapes = shapes
        self.zeroed: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.shape in self._shapes:
                self.zeroed.append(tensor.detach().zero_())
                return tensor
        return func(*args, **kwargs or {})


def _forget_biases(module: Any, _: Any) -> None:
    """Clear the attention-bias cache of timm's LeViT and the like, which outlives a draw."""
    module.attention_bias_cache = {}


def _library(name: str) -> tuple[Any, str]:
    """Return the library's module, or None, and the name in it. Importing one takes seconds."""
    name = f"torchvision:{ADAPTED[name]}" if name in ADAPTED else name
    for prefix, module in LIBRARIES.items():
        if name.startswith(prefix) and not is_user_defined(name):
            inner = name.removeprefix(prefix).removeprefix("timm/")
            return import_module(f"{__name__}.{module}"), inner
    return None, name
