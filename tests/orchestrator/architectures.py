"""Tiny copies of many text architectures, each with the quirks that its tokenizer usually has."""

import torch

from tests.orchestrator.hub_models import WORDS

POSITIONS = 40
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
# Templates for a text and a pair, and whether there is a padding token. None states a limit.
TOKENIZERS = {
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", True),
    "roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>", True),
    "t5": ("$A </s>", "$A </s> $B </s>", True),
    "xlnet": ("$A </s> <s>:2", "$A </s> $B:1 </s>:1 <s>:2", True),
    "llama": ("<s> $A", "<s> $A <s>:1 $B:1", False),
    "opt": ("<s> $A", "<s> $A $B:1", True),
    "gpt2": ("$A", "$A $B:1", False),
}
_LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_USUAL = _LAYER | {"intermediate_size": 16, "max_position_embeddings": POSITIONS}
_GROUPED = _USUAL | {"num_key_value_heads": 1, "head_dim": 8}
_T5 = _LAYER | {"d_ff": 16, "d_kv": 8}
_BART = _LAYER | {"max_position_embeddings": POSITIONS, "encoder_ffn_dim": 16}
_BART |= {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
_MOBILE = {"embedding_size": 8, "intra_bottleneck_size": 8, "num_feedforward_networks": 1}
_FUNNEL = {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 16, "block_sizes": [1, 1, 1]}
# By the class that is saved: the kind of tokenizer, and the configuration.
ARCHITECTURES = {
    "AlbertModel": ("bert", _USUAL | {"embedding_size": 8}),
    "BartModel": ("roberta", _BART),
    "BertForMaskedLM": ("bert", _USUAL),
    "BigBirdModel": ("bert", _USUAL),
    "BloomModel": ("gpt2", _LAYER),
    "ConvBertModel": ("bert", _USUAL | {"embedding_size": 16}),
    "DebertaV2Model": ("bert", _USUAL | {"relative_attention": True}),
    "DistilBertModel": ("bert", _LAYER | {"hidden_dim": 16, "max_position_embeddings": POSITIONS}),
    "DPRQuestionEncoder": ("bert", _USUAL),
    "ElectraModel": ("bert", _USUAL | {"embedding_size": 8}),
    "FalconModel": ("gpt2", _LAYER),
    "FNetModel": ("bert", _USUAL),
    "FunnelModel": ("xlnet", _FUNNEL | {"num_decoder_layers": 1, "architectures": ["FunnelModel"]}),
    "Gemma2ForCausalLM": ("llama", _GROUPED | {"sliding_window": 4}),
    "GPT2LMHeadModel": ("gpt2", _LAYER | {"n_positions": POSITIONS}),
    "GPTNeoXModel": ("gpt2", _USUAL),
    "LlamaForCausalLM": ("llama", _GROUPED),
    "LongformerModel": ("roberta", _USUAL | {"attention_window": 4}),
    "MambaModel": ("gpt2", {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 2}),
    "MixtralModel": ("llama", _GROUPED | {"num_local_experts": 3}),
    "MobileBertModel": ("bert", _USUAL | _MOBILE),
    "ModernBertModel": ("roberta", _USUAL | {"cls_token_id": 0, "sep_token_id": 2}),
    "MPNetModel": ("roberta", _USUAL),
    "MptModel": ("gpt2", _LAYER | {"max_seq_len": POSITIONS}),
    "OPTModel": ("opt", _USUAL | {"ffn_dim": 16, "word_embed_proj_dim": 8}),
    "Qwen3Model": ("gpt2", _GROUPED),
    "RobertaModel": ("roberta", _USUAL | {"type_vocab_size": 1}),
    "SqueezeBertModel": ("bert", _USUAL | {"embedding_size": 16}),
    "T5EncoderModel": ("t5", _T5),
    "T5ForConditionalGeneration": ("t5", _T5),
    "XLMRobertaModel": ("roberta", _USUAL),
    "XLNetModel": ("xlnet", _LAYER | {"d_inner": 16, "d_head": 8}),
}


def write_tokenizer(folder, kind, **special):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    single, pair, pads = TOKENIZERS[kind]
    vocabulary = {word: at for at, word in enumerate([*SPECIAL, *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    usual = {"unk_token": "<unk>", "eos_token": "</s>"} | ({"pad_token": "<pad>"} if pads else {})
    side = "left" if kind in ("llama", "xlnet") else "right"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, padding_side=side, **usual | special
    ).save_pretrained(folder)


def write_architecture(folder, name, seed=0, dtype=torch.float32):
    """Save a model with its tokenizer, and return it. No weight is zero, as after training."""
    import transformers

    kind, sizes = ARCHITECTURES[name]
    build = getattr(transformers, name)
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = build.config_class(vocab_size=len(SPECIAL) + len(WORDS), **ids, **sizes)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = build(config)
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder, kind)
    return model.eval()
