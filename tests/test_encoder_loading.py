"""Checkpoints load strictly and from the named file, and each model is pooled as its own library pools it."""

import argparse
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from evoslide import EvoslideError
from evoslide.encoders.catalogue import IMAGENET
from evoslide.encoders.encoder import Encoder
from evoslide.encoders.transformers_models import POOLINGS
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.extractor import BagExtractor

SIDE = 32
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"image_size": SIDE, "patch_size": 8}
SWIN = {"image_size": SIDE, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
CNN = {"hidden_sizes": [8, 8], "depths": [1, 1]}
MOBILENET = {"depth_multiplier": 0.25}
TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CLASSIFIER_CONFIGS = {
    **dict.fromkeys(["vit", "deit", "vit_msn", "ijepa", "beit", "data2vec-vision"], VIT),
    **dict.fromkeys(["swin", "swinv2"], SWIN),
    **dict.fromkeys(["convnext", "convnextv2"], CNN | {"num_stages": 2}),
    **dict.fromkeys(["mobilenet_v1", "mobilenet_v2"], MOBILENET),
    "resnet": CNN,
    "regnet": CNN | {"groups_width": 8},
    "bit": CNN | {"hidden_sizes": [32, 32], "embedding_size": 8, "num_groups": 1},
    "focalnet": {"image_size": SIDE, "embed_dim": 8, "depths": [1, 1], "hidden_sizes": [8, 16]},
    "hiera": {"image_size": [SIDE, SIDE], "embed_dim": 8, "depths": [1, 1, 1, 1]},
    "levit": {"image_size": SIDE, "hidden_sizes": [16, 32, 48], "num_attention_heads": [1, 1, 1], "depths": [1, 1, 1]},
    "pvt_v2": {"image_size": SIDE, "hidden_sizes": [8, 8, 10, 16], "depths": [1, 1, 1, 1]},
}
BACKBONE_CONFIGS = {
    **dict.fromkeys(["dinov2", "clip_vision_model", "siglip_vision_model"], VIT),
    **dict.fromkeys(["dinov2_with_registers", "dinov3_vit"], VIT | {"num_register_tokens": 2}),
    "dinov3_convnext": CNN,
}
DUAL_CONFIGS = {
    "clip": {"vision_config": VIT, "text_config": TEXT | {"vocab_size": 49408}, "projection_dim": 12},
    "siglip": {"vision_config": VIT, "text_config": TEXT},
}
TILES = np.random.default_rng(0).integers(0, 256, (2, SIDE, SIDE, 3), np.uint8)
SIZE = {"height": SIDE, "width": SIDE}
PROCESSOR = transformers.ViTImageProcessor(size=SIZE, image_mean=[0.6, 0.5, 0.4], image_std=[0.3, 0.2, 0.25])


def process_tiles(processor=PROCESSOR):
    return processor([Image.fromarray(tile) for tile in TILES], return_tensors="pt")["pixel_values"]


def save_model(directory, model_type, options=VIT, factory=transformers.AutoModel.from_config, seed=0):
    """Save a model with an image processor, and return it. No weight keeps a constant that could hide a layer."""
    torch.manual_seed(seed)
    model = factory(transformers.AutoConfig.for_model(model_type, **options)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    for module in model.modules():  # without batch statistics, a deep random CNN's output is constant
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
    if any(module.training for module in model.modules()):
        model(torch.randn(32, 3, SIDE, SIDE))
    model.eval().save_pretrained(directory)
    PROCESSOR.save_pretrained(directory)
    return model


def compute_features(encoder):
    return encoder.network(torch.tensor(TILES))


def assert_close(features, expected):
    assert (expected[0] - expected[1]).abs().max() > 1e-3, "the features must depend on the tile"
    torch.testing.assert_close(torch.as_tensor(features), expected, atol=1e-4, rtol=1e-4)


def test_every_supported_model_type_has_an_oracle():
    assert {*CLASSIFIER_CONFIGS, *BACKBONE_CONFIGS, *DUAL_CONFIGS, "vit_mae"} == set(POOLINGS)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [*((name, {}) for name in CLASSIFIER_CONFIGS), ("beit", {"use_mean_pooling": False})],
)
def test_features_equal_the_input_of_the_librarys_classifier(tmp_path, model_type, overrides):
    factory = transformers.AutoModelForImageClassification.from_config
    options = CLASSIFIER_CONFIGS[model_type] | {"architectures": []} | overrides
    model = save_model(tmp_path, model_type, options, factory)
    for name in {"classifier", "classifier_distill", "cls_classifier"} & dict(model.named_children()).keys():
        model.set_submodule(name, torch.nn.Identity())
    encoder = Encoder(str(tmp_path))
    assert encoder.tile_px == SIDE
    assert_close(compute_features(encoder), model(process_tiles()).logits.flatten(1))


@pytest.mark.parametrize("model_type", BACKBONE_CONFIGS)
def test_features_equal_the_librarys_pooler_output(tmp_path, model_type):
    model = save_model(tmp_path, model_type, BACKBONE_CONFIGS[model_type])
    assert_close(compute_features(Encoder(str(tmp_path))), model(process_tiles()).pooler_output)


@pytest.mark.parametrize("model_type", DUAL_CONFIGS)
def test_image_text_models_give_their_image_embedding_through_openvino(tmp_path, model_type):
    model = save_model(tmp_path, model_type, DUAL_CONFIGS[model_type])
    expected = model.get_image_features(process_tiles()).pooler_output
    assert_close(Encoder(str(tmp_path)).load_runtime("cpu", "fp32", 1)(TILES), expected)


def test_a_clip_image_tower_keeps_its_projection(tmp_path):
    model = save_model(tmp_path, "clip_vision_model", factory=transformers.CLIPVisionModelWithProjection)
    assert_close(compute_features(Encoder(str(tmp_path))), model(process_tiles()).image_embeds)


def test_vit_mae_sees_every_patch_and_is_deterministic(tmp_path):
    options = VIT | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_intermediate_size": 16}
    save_model(tmp_path, "vit_mae", options, transformers.ViTMAEForPreTraining)
    unmasked_model = transformers.AutoModel.from_pretrained(tmp_path, mask_ratio=0.0).requires_grad_(False)
    encoder = Encoder(str(tmp_path), stored_pooling="cls")
    assert encoder.spec.pooling != "cls", "features of randomly masked tiles must be refused"
    assert torch.equal(compute_features(encoder), compute_features(encoder))
    expected = unmasked_model(process_tiles()).last_hidden_state[:, 0]
    assert_close(encoder.load_runtime("cpu", "fp32", 1)(TILES), expected)


@pytest.mark.parametrize("options", [{}, {"do_normalize": False}, {"do_rescale": False}, {"rescale_factor": 1 / 127.5}])
def test_normalisation_equals_the_image_processors(tmp_path, options):
    model = save_model(tmp_path, "vit")
    processor = transformers.ViTImageProcessor(size=SIZE, **options)
    processor.save_pretrained(tmp_path)
    assert_close(compute_features(Encoder(str(tmp_path))), model(process_tiles(processor)).last_hidden_state[:, 0])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert"}, "model type bert"),
        ({"model_type": "detr"}, "model type detr"),
        ({"model_type": "dinov2", "auto_map": {"AutoModel": "modeling.Model"}}, "remote code"),
    ],
)
def test_a_model_without_a_known_pooling_is_refused_with_the_cause(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(EvoslideError, match=cause):
        Encoder(str(tmp_path))


def test_a_catalogue_name_does_not_impose_its_pooling_on_another_model_type(tmp_path):
    save_model(tmp_path, "swin", SWIN)
    with pytest.raises(EvoslideError, match="holds a swin model"):
        _ = Encoder("phikon", tmp_path).network


@pytest.mark.parametrize("filename", ["tuned.safetensors", "tuned.pth"])
@pytest.mark.parametrize("prefix", ["", "module.backbone.", "vit."])
def test_the_named_transformers_file_is_loaded(tmp_path, filename, prefix):
    save_model(tmp_path / "base", "vit")
    tuned_model = save_model(tmp_path / "tuned", "vit", seed=1)
    state = {prefix + key: tensor for key, tensor in load_file(tmp_path / "tuned/model.safetensors").items()}
    (save_file if filename.endswith(".safetensors") else torch.save)(state, tmp_path / "base" / filename)
    encoder = Encoder(str(tmp_path / "base"), tmp_path / "base" / filename)
    assert_close(compute_features(encoder), tuned_model(process_tiles()).last_hidden_state[:, 0])


def test_a_models_own_key_prefix_is_kept(tmp_path):
    model = save_model(tmp_path, "pvt_v2", CLASSIFIER_CONFIGS["pvt_v2"])
    assert_close(compute_features(Encoder(str(tmp_path))), model(process_tiles()).last_hidden_state.mean((2, 3)))


def test_a_sharded_checkpoint_is_loaded(tmp_path):
    model = save_model(tmp_path / "whole", "vit")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="8KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 1
    encoder = Encoder(str(tmp_path / "whole"), tmp_path / "sharded")
    assert_close(compute_features(encoder), model(process_tiles()).last_hidden_state[:, 0])


@pytest.mark.parametrize(
    ("overrides", "prefix", "cause"),
    [
        ({}, "student.", "it lacks"),
        ({"num_hidden_layers": 1}, "", "it lacks"),
        ({"num_hidden_layers": 3}, "", "would not use"),
        ({"intermediate_size": 8}, "", "another shape"),
    ],
)
@pytest.mark.parametrize("filename", ["model.safetensors", "tuned.safetensors"])
def test_a_transformers_checkpoint_that_does_not_fit_is_refused(tmp_path, overrides, prefix, cause, filename):
    save_model(tmp_path / "base", "vit")
    save_model(tmp_path / "other", "vit", VIT | overrides)
    state = load_file(tmp_path / "other/model.safetensors")
    path = tmp_path / "base" / filename
    save_file({prefix + key: tensor for key, tensor in state.items()}, path)
    with pytest.raises(EvoslideError, match=f"{filename} does not fit.*{cause}"):
        _ = Encoder(str(tmp_path / "base"), None if filename == "model.safetensors" else path).network


def test_a_missing_pooler_leaves_the_digest_constant(tmp_path):
    save_model(tmp_path, "vit", factory=transformers.AutoModelForImageClassification.from_config)
    assert len({Encoder(str(tmp_path)).network.compute_weights_digest() for _ in range(2)}) == 1


def test_the_cache_key_covers_the_config_beside_the_weights(tmp_path):
    save_model(tmp_path, "vit")
    cache_key = Encoder("phikon", tmp_path / "model.safetensors").cache_key
    transformers.ViTConfig(**VIT | {"num_attention_heads": 16}).save_pretrained(tmp_path)
    assert Encoder("phikon", tmp_path / "model.safetensors").cache_key != cache_key


@pytest.mark.parametrize("model_type", ["swin", "convnext"])
def test_the_first_token_pooling_of_existing_features_is_restored(tmp_path, model_type):
    hidden_state = save_model(tmp_path, model_type, CLASSIFIER_CONFIGS[model_type])(process_tiles()).last_hidden_state
    restored, current = Encoder(str(tmp_path), stored_pooling="cls"), Encoder(str(tmp_path))
    assert (restored.spec.pooling, current.spec.pooling) == ("cls", "pooler")
    assert restored.cache_key != current.cache_key
    assert_close(compute_features(restored), hidden_state[:, 0] if model_type == "swin" else hidden_state.mean((2, 3)))


def test_extraction_for_a_stored_model_inherits_its_pooling(tmp_path):
    save_model(tmp_path, "swin", SWIN)
    config = ExtractionConfig(encoder=str(tmp_path), device="cpu")
    with BagExtractor(config, jobs=1) as extractor:
        stored_spec = replace(extractor.engine.spec, pooling="cls")
        assert stored_spec.list_differences(extractor.engine.spec)
    with BagExtractor(config.inherit(stored_spec), jobs=1) as extractor:
        assert extractor.engine.spec == stored_spec


def create_timm_model(name="test_vit", **options):
    torch.manual_seed(0)
    return timm.create_model(name, **options).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("test_vit", {"depth": 7}, r"would not use \(blocks\.6"),
        ("test_vit", {"depth": 5}, r"lacks 12 tensors \(blocks\.5"),
        ("test_vit", {"qk_norm": True}, r"would not use \(blocks\.0\.attn\.k_norm"),
        ("test_vit", {"mlp_ratio": 2}, "another shape"),
        ("test_resnet", {"layers": [2, 1, 1, 1]}, r"would not use \(layer1\.1"),
    ],
)
def test_a_timm_checkpoint_that_does_not_fit_is_refused(tmp_path, name, options, cause):
    timm.models._hub.save_for_hf(create_timm_model(name), tmp_path, safe_serialization=True)
    save_file(create_timm_model(name, **options).state_dict(), tmp_path / "model.safetensors")
    for encoder in (Encoder(name, tmp_path / "model.safetensors"), Encoder(name, tmp_path), Encoder(str(tmp_path))):
        with pytest.raises(EvoslideError, match=cause):
            _ = encoder.network


def test_layer_scale_is_not_dropped(tmp_path):
    torch.save(create_timm_model("vit_tiny_patch16_224", init_values=1e-5).state_dict(), tmp_path / "weights.pth")
    with pytest.raises(EvoslideError, match=r"would not use \(blocks\.0\.ls1\.gamma"):
        _ = Encoder("vit_tiny_patch16_224", tmp_path / "weights.pth").network


@pytest.mark.parametrize(
    ("container", "prefix"),
    [(None, ""), ("state_dict", "model."), ("model", "_orig_mod.module."), ("teacher", "module.backbone.")],
)
def test_a_training_checkpoint_loads_without_its_classifier(tmp_path, container, prefix):
    model = create_timm_model(num_classes=7, img_size=160)
    state = {prefix + key: tensor for key, tensor in model.state_dict().items()}
    torch.save({container: state, "args": argparse.Namespace(), "epoch": 3} if container else state, tmp_path / "w.pth")
    loaded_state = Encoder("test_vit", tmp_path / "w.pth").network.backbone.state_dict()
    model.reset_classifier(0)
    torch.testing.assert_close(loaded_state, model.state_dict(), atol=0, rtol=0)


def test_a_directory_of_several_checkpoints_is_refused(tmp_path):
    for filename in ("epoch1.safetensors", "epoch2.safetensors"):
        save_file(create_timm_model().state_dict(), tmp_path / filename)
    with pytest.raises(EvoslideError, match=r"several checkpoints: epoch1\.safetensors, epoch2"):
        _ = Encoder("test_vit", tmp_path).network


def save_timm_directory(directory, **model_args):
    model = create_timm_model(num_classes=0, img_size=SIDE, **model_args)
    model.pretrained_cfg |= {"mean": IMAGENET[0], "std": IMAGENET[1], "input_size": (3, SIDE, SIDE)}
    timm.models._hub.save_for_hf(model, directory, model_args=model_args | {"img_size": SIDE}, safe_serialization=True)
    return model


def test_a_timm_config_sets_the_pooling_of_separate_weights(tmp_path):
    model = save_timm_directory(tmp_path, global_pool="avg", fc_norm=False)
    images = process_tiles(transformers.ViTImageProcessor(size=SIZE, image_mean=IMAGENET[0], image_std=IMAGENET[1]))
    assert_close(compute_features(Encoder(str(tmp_path), tmp_path / "model.safetensors")), model(images))


def test_a_timm_model_that_returns_tokens_is_refused(tmp_path):
    save_timm_directory(tmp_path, global_pool="")
    with pytest.raises(EvoslideError, match="not a vector"):
        _ = Encoder(str(tmp_path)).identity


def test_a_wrong_tile_size_names_the_right_one(tmp_path):
    save_model(tmp_path, "vit")
    with pytest.raises(EvoslideError, match=f"Give --tile-px {SIDE}"):
        _ = Encoder(str(tmp_path), tile_px=64).identity


class HubHandler(BaseHTTPRequestHandler):
    """A hub on which UNI is gated, and no other model exists."""

    def do_HEAD(self):
        is_gated = "/UNI/" in self.path
        self.send_response(401 if is_gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("name", "is_offline", "cause"),
    [
        ("uni", False, "It is gated: ask for access at https://huggingface.co/MahmoodLab/UNI"),
        ("someone/absent", False, "No directory or public model"),
        ("uni", True, "the hub is unreachable"),
        ("phikon", True, "the hub is unreachable"),
    ],
)
def test_a_download_error_names_its_cause(tmp_path, monkeypatch, name, is_offline, cause):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for constant, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": is_offline,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, constant, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(EvoslideError) as raised:
            _ = Encoder(name).network
        server.shutdown()
    assert cause in str(raised.value)
    assert ("gated:" in str(raised.value)) == ("gated:" in cause)
