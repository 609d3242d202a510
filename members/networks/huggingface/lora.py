"""Add low-rank adapters (LoRA; Hu et al., 2022) through peft, or merge in published ones."""

from typing import Any

from torch import nn

from members.errors import InputError, import_extra
from members.networks.huggingface import transformers
from members.networks.huggingface.source import PinnedModel

# The query and value projections of attention, by the names that transformers gives them. The last
# four hold the key's projection too.
ATTENTION_LAYERS = {
    *("query", "value", "q_proj", "v_proj", "q_lin", "v_lin", "q", "v", "query_proj", "value_proj"),
    *("c_attn", "query_key_value", "qkv_proj", "Wqkv"),
}


def add_adapters(backbone: nn.Module, rank: int) -> None:
    """Adapt attention's queries and values, or else every linear layer and convolution.

    Rank 0 only freezes.
    """
    backbone.requires_grad_(False)
    if not rank:
        return
    transposed = transformers().pytorch_utils.Conv1D
    kinds = nn.Linear, transposed, nn.Conv2d
    modules = {n: one for n, one in backbone.named_modules() if getattr(one, "groups", 1) == 1}
    # A subclass may do anything with its weight, so it is adapted only if there is nothing else.
    layers = {name: one for name, one in modules.items() if type(one) in kinds} or {
        name: one for name, one in modules.items() if isinstance(one, (*kinds, nn.Conv1d))
    }
    if not layers:
        raise InputError("it has no layer that takes adapters: set model.lora to 0, or remove it")
    names = [name for name in layers if name.rpartition(".")[2] in ATTENTION_LAYERS]
    # Mamba's fused kernels read the weight of `out_proj` without calling it, so peft refuses it.
    is_mamba = "Mamba" in type(backbone).__name__
    names = names or [name for name in layers if not (is_mamba and name.endswith("out_proj"))]
    peft = import_extra("peft", "hf")
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=names,
        fan_in_fan_out=any(isinstance(layers[name], transposed) for name in names),
    )
    peft.inject_adapter_in_model(config, backbone)


def merged(model: Any, adapter: PinnedModel) -> nn.Module:
    """Merge a saved adapter into the model's weights, less the head that it was trained with."""
    peft = import_extra("peft", "hf")
    config = peft.PeftConfig.from_pretrained(adapter.place, **adapter.options)
    if config.is_prompt_learning:
        raise InputError(f"{adapter.place} holds a learnt prompt, which merges into no weights")
    modules, state = dict(model.named_modules()), model.state_dict()
    prefix = f"{model.base_model_prefix}."
    inside = "" if model.base_model is model else prefix

    def ours(name: str) -> str:
        """Rename a saved tensor for this model. Only one of the two models may have a head."""
        name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
        bare = name.removeprefix(prefix)
        return inside + bare if inside + bare.partition(".")[0] in modules else name

    whole, added, targets = {}, {}, set()
    saved = peft.load_peft_weights(adapter.place, device="cpu", **adapter.options)
    for name, tensor in ((ours(name), tensor) for name, tensor in saved.items()):
        if not name.startswith(inside) or name.partition(".")[0] not in modules:
            continue
        if name in state:
            whole[name] = tensor
            continue
        added[f"base_model.model.{name}"] = tensor
        while name not in modules:
            name = name.rpartition(".")[0]
        targets.add(name)
    if not targets:
        raise InputError(f"the adapter in {adapter.place} fits no layer of its base model")
    model.load_state_dict(whole, strict=False)
    config.task_type, config.modules_to_save, config.target_modules = None, None, targets
    config.base_model_name_or_path = model.name_or_path  # peft warns of any other.
    for setting in ("rank_pattern", "alpha_pattern"):
        if pattern := getattr(config, setting, None):
            setattr(config, setting, {ours(name): value for name, value in pattern.items()})
    if getattr(config, "layers_to_transform", None) is not None:
        config.layers_to_transform = config.layers_pattern = None
    adapted = peft.get_peft_model(model, config)
    if unused := peft.set_peft_model_state_dict(adapted, added).unexpected_keys:
        raise InputError(f"the adapter in {adapter.place} has '{unused[0]}', which fits no layer")
    return adapted.merge_and_unload().requires_grad_()
