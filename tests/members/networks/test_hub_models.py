"""What is found out about a Hugging Face model by trying it, and which weights it starts from."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

from members.data.preprocessing.texts import TextFormat, text_inputs
from members.errors import InputError
from members.networks.huggingface.download import model_files
from members.networks.huggingface.network import HuggingFaceNetwork
from members.networks.huggingface.preprocessing import image_format
from members.networks.huggingface.source import _file_digest, sources_of
from members.nn.models import assign, state_of
from tests.orchestrator.architectures import POSITIONS, write_architecture, write_tokenizer
from tests.orchestrator.hub_models import write_image_model


def opened(place, lora=0, columns=1):
    """Return the network with its published weights, and a function that encodes rows."""
    files = model_files(f"hf:{place}", text=True, images=False)
    network = HuggingFaceNetwork(f"hf:{place}", None, 3, False, True, None, files.config, lora)
    model, found = network.build().eval(), files.tokenizer
    assign(state_of(model), network.published_trunk())
    form = TextFormat.of("ab"[:columns], found.content, found.pad_id, found.max_tokens or 512)
    return model, lambda rows: text_inputs(torch.from_numpy(form.encode(form.matched(rows))))


@pytest.mark.parametrize(
    ("name", "reads_padding", "limit"),
    [
        ("MobileBertModel", True, POSITIONS),
        ("FNetModel", True, POSITIONS),
        ("RobertaModel", False, POSITIONS - 2),
        ("OPTModel", False, POSITIONS),
        ("T5EncoderModel", False, 512),
    ],
)
def test_a_text_is_cut_to_what_the_model_takes_and_ignores_its_batch(
    name, reads_padding, limit, tmp_path
):
    write_architecture(tmp_path, name)
    model, encode = opened(tmp_path, lora=2)
    texts = ["my card is", "loan " * 600, "pin", "the euro rate"]
    assert encode(texts)["input_ids"].shape[1] == limit
    alone = torch.cat([model(**encode([text])) for text in texts])
    torch.testing.assert_close(model(**encode(texts)), alone, rtol=0, atol=1e-5)
    assert model.traits.reads_padding == reads_padding


def test_attention_runs_without_cudnn_and_leaves_its_switch_on(tmp_path):
    write_architecture(tmp_path, "RobertaModel")
    (model, encode), seen = opened(tmp_path), []
    is_on = torch.backends.cuda.cudnn_sdp_enabled
    model.backbone.register_forward_hook(lambda *_: seen.append(is_on()))
    model(**encode(["pin"]))
    assert seen == [False] and is_on()


@pytest.mark.parametrize(
    ("kind", "ids"),
    [("gpt2", [4, 2, 5]), ("opt", [0, 4, 2, 5]), ("llama", [0, 4, 0, 5]), ("t5", [4, 2, 5, 2])],
)
def test_a_pair_has_one_boundary(kind, ids, tmp_path):
    write_architecture(tmp_path, "GPT2LMHeadModel")
    write_tokenizer(tmp_path, kind)
    assert opened(tmp_path, columns=2)[1]([("my", "the")])["input_ids"].tolist() == [ids]


def test_tokens_that_the_model_cannot_embed_never_reach_it(tmp_path):
    write_architecture(tmp_path, "GPT2LMHeadModel")
    write_tokenizer(tmp_path, "gpt2", pad_token="[PAD]")
    model, encode = opened(tmp_path)
    assert model(**encode(["my", "a [PAD] card"])).isfinite().all()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 10}))
    with pytest.raises(InputError, match="ids up to 21, and the model embeds only 10"):
        opened(tmp_path)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(
            task_type="SEQ_CLS",
            r=2,
            target_modules=r"model\..*\.(q_proj|v_proj)|model.embed_tokens",
            alpha_pattern={"model.layers.0.self_attn.v_proj": 3},
            modules_to_save=["norm"],
        ),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
    ids=["lora", "ia3"],
)
def test_a_saved_adapter_is_merged_without_its_head(adapter, beside, tmp_path):
    write_architecture(tmp_path / "base", "LlamaForCausalLM")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(base, copy.deepcopy(adapter)).eval()
    for weight in (one for one in adapted.parameters() if one.requires_grad):
        weight.data += 0.3 * torch.randn_like(weight)
    adapted.save_pretrained(folder := tmp_path / ("base" if beside else "adapter"))
    model, encode = opened(folder)
    ids = encode(["my card is not a loan"])["input_ids"]
    torch.testing.assert_close(model.backbone(ids)[0], base.model(ids)[0], rtol=0, atol=1e-4)


def test_a_hub_model_stays_at_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, old, new = tmp_path / "models--a--b", "1" * 40, "2" * 40
    weights = {
        commit: write_architecture(repository / "snapshots" / commit, "RobertaModel", seed)
        .get_input_embeddings()
        .weight
        for seed, commit in enumerate((old, new))
    }

    def starts_from(name, files):
        network = HuggingFaceNetwork(name, None, 3, False, True, None, files.config)
        found = network.published_trunk()["backbone.embeddings.word_embeddings.weight"]
        return [commit for commit in weights if weights[commit].equal(found)]

    (repository / "refs").mkdir()
    for ref in ("main", "v1"):
        (repository / "refs" / ref).write_text(old)
    first = model_files("hf:a/b", text=True, images=False)
    (repository / "refs/main").write_text(new)
    assert first.pins == starts_from("hf:a/b", first) == [old]
    for name, commit in (("hf:a/b", new), ("hf:a/b@v1", old), (f"hf:a/b@{old}", old)):
        assert starts_from(name, model_files(name, text=True, images=False)) == [commit]


def photograph(side=300):
    coarse = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


@pytest.mark.parametrize(
    "name", ["EfficientNet", "MobileViT", "Levit", "PoolFormer", "ConvNext", "ViT", "DeiT", "Bit"]
)
def test_an_image_gets_the_pixels_that_its_processor_gives(name):
    processor = getattr(transformers, f"{name}ImageProcessor")()
    if name == "MobileViT":  # The published ones' sizes. The defaults pad.
        processor = type(processor)(size={"shortest_edge": 288})
    form, blue_first = image_format(processor)
    ours = (form.pixels([photograph()])[0] - np.array(form.mean)) / np.array(form.std)
    theirs = processor(photograph(), return_tensors="pt")["pixel_values"][0].permute(1, 2, 0)
    gap = ours - (theirs.flip(-1) if blue_first else theirs).numpy()
    assert np.abs(gap * form.std).mean() < 1 and blue_first == (name == "MobileViT")


def test_a_model_that_takes_blue_first_gets_it(tmp_path):
    name = write_image_model(tmp_path, "resnet")
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 18}, crop_size=16)
    processor.save_pretrained(tmp_path)
    files = model_files(name, text=False, images=True)
    network = HuggingFaceNetwork(name, (3, 16, 16), 2, False, True, None, files.config)
    model, seen, red = network.build().eval(), [], Image.new("RGB", (20, 20), (200, 90, 10))
    model.base_model.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model(torch.from_numpy(files.images.pixels([red])).permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(seen[0], processor(red, return_tensors="pt")["pixel_values"])


def test_preprocessing_that_cannot_be_followed_is_refused_by_its_cause(tmp_path):
    with pytest.raises(InputError, match="does more than resize, crop and normalise"):
        image_format(transformers.DeiTImageProcessor(size=64, crop_size=96))
    with pytest.raises(InputError, match=r"gives \[3, 32, 64\]"):
        image_format(transformers.ViTImageProcessor(size={"height": 32, "width": 64}))
    config = {"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="name it timm:resnet18"):
        model_files(f"hf:{tmp_path}", text=False, images=True)


def test_a_folder_is_hashed_again_only_once_it_has_changed(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("weights")
    pins = [sources_of(f"hf:{tmp_path}")[0].pin]
    hashed = _file_digest.cache_info().misses
    sources_of(f"hf:{tmp_path}", pins)
    assert _file_digest.cache_info().misses == hashed
    (tmp_path / "model.safetensors").write_text("other weights")
    with pytest.raises(InputError, match="have changed"):
        sources_of(f"hf:{tmp_path}", pins)
