"""Build a Hugging Face model from its configuration, with a fresh head and perhaps adapters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from members.errors import InputError
from members.files import Tensors
from members.networks import Network
from members.networks.huggingface import transformers
from members.networks.huggingface.download import configuration, findings, pretrained_model
from members.networks.huggingface.lora import add_adapters
from members.networks.huggingface.text import TextModel, TextTraits
from members.nn.models import state_of
from members.seeds import global_seed


@dataclass(frozen=True)
class HuggingFaceNetwork(Network):
    """An image classifier if `shape` is an image's, and otherwise a `TextModel`.

    `config` is the content of config.json. `lora` is the adapters' rank; None trains all weights.
    """

    config: str = "{}"
    lora: int | None = None

    @property
    def channels_last(self) -> bool:
        return False

    @property
    def takes_floats(self) -> bool:
        return self._takes_images

    def head(self, model: nn.Module) -> list[str]:
        inside = set(map(id, state_of(self._backbone(model)).values()))
        return [name for name, tensor in state_of(model).items() if id(tensor) not in inside]

    def published_trunk(self) -> Tensors:
        with global_seed("download"):
            config, pins = self._configuration(), findings(self.config).get("pins", ())
            loaded, missing = pretrained_model(self.name, self._auto_class(), config, pins)
            tensors = loaded.state_dict(keep_vars=True)
            model = self._with_head(loaded)
            if self.lora:
                add_adapters(self._backbone(model), self.lora)
        published = {id(tensor): key for key, tensor in tensors.items()}
        # A tied weight has several names, and the files need only one of them.
        present = {id(tensor) for key, tensor in tensors.items() if key not in missing}
        head, trunk = self.head(model), {}
        for name, tensor in state_of(model).items():
            if name not in head and id(tensor) in published:
                if id(tensor) not in present:
                    raise InputError(f"the files of {self.name} lack '{published[id(tensor)]}'")
                trunk[name] = tensor.detach()
        return trunk

    def _maker(self) -> Callable[[], nn.Module]:
        def make() -> nn.Module:
            model = self._with_head(
                self._auto_class().from_config(
                    self._configuration(), dtype=torch.float32, trust_remote_code=False
                )
            )
            if self.lora is not None:
                add_adapters(self._backbone(model), self.lora)
            return model

        return make

    @property
    def _takes_images(self) -> bool:
        return len(self.shape or ()) == 3

    def _auto_class(self) -> Any:
        library = transformers()
        return library.AutoModelForImageClassification if self._takes_images else library.AutoModel

    def _configuration(self) -> Any:
        config = configuration(self.name, self.config)
        config.num_labels = self.outputs
        return config

    def _with_head(self, model: nn.Module) -> nn.Module:
        found = findings(self.config)
        if not self._takes_images:
            traits = TextTraits(**found["text"]) if "text" in found else None
            return TextModel(model, self.outputs, traits)
        if found.get("blue_first"):
            model.register_forward_pre_hook(_blue_first, with_kwargs=True)
        return model

    def _backbone(self, model: Any) -> nn.Module:
        return model.base_model if self._takes_images else model.backbone


def _blue_first(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (args[0].flip(1), *args[1:]), kwargs
    return args, kwargs | {"pixel_values": kwargs["pixel_values"].flip(1)}
