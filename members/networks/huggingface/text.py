"""A head on a transformer for text, and the trial passes that show how to run that transformer."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from members.networks.huggingface import transformers
from members.nn.devices import is_gpu
from members.nn.models import perturb

# The length of the made-up text in a trial.
TRIAL_TOKENS = 12


@dataclass(frozen=True)
class TextTraits:
    """What a trial found: the `width` of the last states, and the `fewest` tokens that can be run.

    `reads_padding` is True if padding changes the real tokens' states in spite of the mask.
    Such a model, as MobileBERT is, runs each length of text separately, which is slower.
    """

    width: int
    fewest: int = 1
    reads_padding: bool = False


class TextModel(nn.Module):
    """A linear head on the normalised mean of a transformer's last hidden states."""

    def __init__(self, transformer: Any, outputs: int, traits: TextTraits | None = None) -> None:
        super().__init__()
        self.traits = traits or TextTraits(transformer.config.hidden_size)
        _mask_without_waiting(transformer)
        self.backbone = _backbone_of(transformer)
        self.head = nn.Linear(self.traits.width, outputs)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        pool = self._mean_by_length if self.traits.reads_padding else self._mean
        mean = pool(input_ids, mask, types)
        # Models' states differ a hundredfold in size, and one learning rate should suit all.
        return self.head(nn.functional.layer_norm(mean, mean.shape[-1:]))

    def _mean(self, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        if self.traits.fewest > 1 and (lacking := self.traits.fewest - ids.shape[1]) > 0:
            ids, mask, types = (nn.functional.pad(one, (0, lacking)) for one in (ids, mask, types))
        states = _states(self.backbone, ids, mask, types)
        if states.shape[:-1] != ids.shape:  # It has pooled them itself, wholly or in part.
            return states.reshape(len(ids), -1, states.shape[-1]).mean(dim=1)
        return (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)

    def _mean_by_length(self, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        """Run the rows of each length by themselves, without the padding at their ends."""
        lengths, order = mask.sum(dim=1).sort(stable=True)
        widths, counts = lengths.cpu().unique(return_counts=True)
        means = [
            self._mean(*(one[rows, :width] for one in (ids, mask, types)))
            for width, rows in zip(widths.tolist(), order.split(counts.tolist()), strict=True)
        ]
        return torch.cat(means)[order.argsort()]


@torch.no_grad()
def tried(transformer: Any, tokens: list[int], longest: int) -> tuple[TextTraits, int]:
    """Try a transformer. Return its traits, and the most tokens that it takes, up to `longest`.

    `tokens` has some ordinary ids. The transformer's weights are changed.
    """
    backbone = _backbone_of(transformer).eval()
    perturb(backbone.parameters(), 0.1)  # A weight that starts at zero would hide its path.

    def states(length: int, padding: int = 0, filler: int = 0) -> Tensor:
        text = [tokens[at % len(tokens)] for at in range(length)]
        ids = torch.tensor([text + [filler] * padding])
        mask = torch.tensor([[1] * length + [0] * padding])
        return _states(backbone, ids, mask, torch.zeros_like(ids))[0]

    def takes(length: int) -> bool:
        try:
            states(length)
        except (IndexError, RuntimeError, ValueError):
            return False
        return True

    usual = min(TRIAL_TOKENS, longest)
    *positions, width = states(usual).shape
    fewest = 1 + max((length for length in range(1, usual) if not takes(length)), default=0)
    most, too_many = (longest if takes(longest) else usual), longest
    while too_many - most > 1:
        middle = (most + too_many) // 2
        most, too_many = (middle, too_many) if takes(middle) else (most, middle)

    length = max(fewest, usual // 2 - 1)
    backbone.train()
    states(length)  # Some take fewer lengths in training.
    backbone.eval()
    if positions != [usual]:
        return TextTraits(width, fewest, reads_padding=True), most

    # Padding may count by its ids, or by its length alone. Only the length changes the rounding.
    one, other = (states(length, usual - length, at)[:length] for at in (tokens[0], tokens[-1]))
    alone, padded = states(length), states(length, most - length)[:length]
    size = float(alone.abs().max())
    reads = (one - other).abs().max() > 1e-6 * size or (alone - padded).abs().max() > 1e-4 * size
    return TextTraits(width, fewest, bool(reads)), most


class _NoPooler(nn.Module):
    """Replaces a pooler, which is unused, and which some models call without looking for it."""

    def forward(self, states: Tensor) -> Tensor:
        return states[:, :0]


def _backbone_of(transformer: Any) -> Any:
    # An encoder that was saved without its decoder is built with one, though its config denies it.
    is_split = "decoder_input_ids" in inspect.signature(transformer.forward).parameters
    is_split = is_split or getattr(transformer.config, "is_encoder_decoder", False)
    backbone = transformer.get_encoder() if is_split else transformer
    if getattr(backbone, "pooler", None) is not None:
        backbone.pooler = _NoPooler()
    return backbone


def _states(backbone: Any, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
    kinds = getattr(getattr(backbone, "config", None), "type_vocab_size", 0)
    given = {"token_type_ids": types.clamp_max(kinds - 1)} if kinds > 1 else {}
    with _without_cudnn_attention():
        return backbone(input_ids=ids, attention_mask=mask, **given)[0]


def _mask_without_waiting(transformer: Any) -> None:
    """Always build the attention mask on a GPU. Asking whether it is needed waits for the GPU."""
    if transformer.config._attn_implementation != "sdpa" or not transformer.is_backend_compatible():
        return
    library, name = transformers(), "multiswag_sdpa"
    usual = library.AttentionMaskInterface()["sdpa"]

    def mask(*args: Any, **settings: Any) -> Tensor | None:
        if (padding := settings.get("attention_mask")) is not None and is_gpu(padding.device):
            settings |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return usual(*args, **settings)

    library.AttentionInterface.register(name, library.AttentionInterface()["sdpa"])
    library.AttentionMaskInterface.register(name, mask)
    transformer.set_attn_implementation(name)


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Switch off cuDNN's attention, which plans for each new shape. Text has dozens of shapes."""
    # All threads share the switch, so only one that finds it on restores it.
    if was_on := torch.backends.cuda.cudnn_sdp_enabled():
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if was_on:
            torch.backends.cuda.enable_cudnn_sdp(True)
