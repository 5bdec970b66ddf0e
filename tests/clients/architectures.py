"""Small random models, without dropout. A builder returns a module that gives a loss and an output, and a batch."""

import functools

import torch

VOCABULARY, WIDTH, CLASSES = 53, 16, 5

SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
TWO_STACKS = {
    **{f"{stack}_layers": 1 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 24 for stack in ("encoder", "decoder")},
    "decoder_start_token_id": 1,
}
PATCHES = {"image_size": 16, "patch_size": 8}


def tokens():
    """One of the two sentences is padded."""
    ids = torch.randint(3, VOCABULARY, (2, 6))
    ids[1, 4:] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def text():
    batch = tokens()
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)}


def classes(rows=2):
    return {"labels": torch.randint(CLASSES, (rows,))}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 16, 16)}


def images():
    return {**pixels(), **classes()}


def captions():
    return {**tokens(), **pixels(), "return_loss": True}


class FromTransformers(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        result = self.model(**batch)
        return result.loss, result.logits if "logits" in result else result.logits_per_text


class FromTimm(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images, labels):
        logits = self.model(images)
        return torch.nn.functional.cross_entropy(logits, labels), logits


def _without_dropout(config):
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    for name in config.sub_configs:
        if getattr(config, name) is not None:
            _without_dropout(getattr(config, name))
    return config


def _from_transformers(head, kind, make_batch, options):
    import transformers

    config_class = transformers.CONFIG_MAPPING[kind]
    known = {
        name: value
        for name, value in SMALL.items()
        if hasattr(config_class, config_class.attribute_map.get(name, name))
    }
    known = {config_class.attribute_map.get(name, name): value for name, value in known.items()}
    config = _without_dropout(config_class(**{**known, "num_labels": CLASSES, **options}))
    return FromTransformers(getattr(transformers, f"AutoModel{head}").from_config(config)), make_batch()


def _from_timm(name, size, options):
    from import_timm import timm

    model = timm.create_model(name, num_classes=CLASSES, **options)
    return FromTimm(_nudged(model)), {"images": torch.randn(4, 3, size, size), **classes(4)}


@torch.no_grad()
def _nudged(model):
    """timm starts many scales at or near zero, which would hide the branches behind them."""
    for parameter in model.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def hf(head, kind, make_batch, **options):
    return "Transformers", functools.partial(_from_transformers, head, kind, make_batch, options)


def causal(kind, **options):
    return hf("ForCausalLM", kind, text, **options)


def masked(kind, **options):
    return hf("ForMaskedLM", kind, text, **options)


def vision(kind, **options):
    return hf("ForImageClassification", kind, images, **options)


def tm(name, size=32, **options):
    return "timm", functools.partial(_from_timm, name, size, options)


ARCHITECTURES = {
    "GPT-2": causal("gpt2"),
    "GPT-NeoX": causal("gpt_neox"),
    "OPT": causal("opt", ffn_dim=24, word_embed_proj_dim=WIDTH),
    "BLOOM": causal("bloom"),
    "Falcon": causal("falcon"),
    "Llama": causal("llama", **GROUPED),
    "Mistral": causal("mistral", **GROUPED, sliding_window=3),
    "Qwen2": causal("qwen2", **GROUPED),
    "Qwen3": causal("qwen3", **GROUPED),
    "Gemma 2": causal("gemma2", **GROUPED, sliding_window=3),
    "Phi-3": causal("phi3"),
    "Mixtral": causal("mixtral", **GROUPED, num_local_experts=4, output_router_logits=True),
    "Qwen3 MoE": causal(
        "qwen3_moe", **GROUPED, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8
    ),
    "Mamba": causal("mamba", state_size=4),
    "BERT": masked("bert"),
    "RoBERTa": masked("roberta"),
    "DistilBERT": hf("ForSequenceClassification", "distilbert", lambda: tokens() | classes(), hidden_dim=24),
    "ALBERT": masked("albert", embedding_size=8),
    "DeBERTa v2": masked(
        "deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=4
    ),
    "ModernBERT": masked(
        "modernbert", num_hidden_layers=2, local_attention=4, cls_token_id=1, sep_token_id=2
    ),
    "T5": hf("ForSeq2SeqLM", "t5", text, d_kv=8, d_ff=24, decoder_start_token_id=0),
    "BART": hf("ForSeq2SeqLM", "bart", text, **TWO_STACKS),
    "Whisper": hf(
        "ForSpeechSeq2Seq",
        "whisper",
        lambda: {"input_features": torch.randn(2, 8, 12), "labels": text()["labels"]},
        **TWO_STACKS,
        num_mel_bins=8,
        max_source_positions=6,
        max_target_positions=8,
    ),
    "Wav2Vec2": hf(
        "ForAudioClassification",
        "wav2vec2",
        lambda: {"input_values": torch.randn(2, 64), **classes()},
        conv_dim=(8, 8),
        conv_stride=(4, 2),
        conv_kernel=(6, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        classifier_proj_size=8,
        mask_time_prob=0.0,
    ),
    "ViT": vision("vit", **PATCHES),
    "DINOv2": vision("dinov2", image_size=24, patch_size=8),
    "CLIP": hf("", "clip", captions, text_config=SMALL, vision_config=SMALL | PATCHES, projection_dim=8),
    "SegFormer": hf(
        "ForSemanticSegmentation",
        "segformer",
        lambda: {**pixels(), "labels": torch.randint(CLASSES, (2, 16, 16))},
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
    ),
    "ResNet": tm("test_resnet", channels=(8, 8, 16, 16), stem_width=8),
    "ConvNeXt": tm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), size=64),
    "EfficientNet": tm("test_efficientnet", size=64),
    "DenseNet": tm("densenet121", block_config=(1, 1), growth_rate=4),
    "Swin": tm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        embed_dim=8,
        depths=(2, 1),
        num_heads=(1, 2),
        window_size=4,
        drop_path_rate=0.0,
    ),
    "DeiT": tm("deit_tiny_distilled_patch16_224", img_size=32, embed_dim=WIDTH, depth=1, num_heads=2),
    "EVA-02": tm("eva02_tiny_patch14_224", size=28, img_size=28, embed_dim=WIDTH, depth=1, num_heads=2),
}
