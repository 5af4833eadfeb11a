"""Encoders by name give what their own libraries give."""

import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import cross_learning
from cross_learning import Consensus
from cross_learning.core.networks.pretrained import pretrained
from cross_learning.core.networks.text import TextBackbone, text_encoder
from cross_learning.errors import UsageError
from datamodules import DomainFolderDataModule
from tests.encoders import MEAN, SIZES, STD, image_model, text_model, write_json
from tests.helpers import trainer

TEXTS = ["a good book", "the toy was very very bad " * 9, "", "Poor, ünknown"]


def images(side):
    return {"domains": ["a"], "classes": ["x", "y"], "counts": [4], "input_shape": [3, side, side]}


def embed(name, max_tokens=None):
    return TextBackbone(*text_encoder(name, True, {"max_tokens": max_tokens}), 1).embed(TEXTS)


@torch.no_grad()
def hidden_states(folder, limit, prefix=""):
    """By transformers alone, one text at a time and so without padding."""
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokens = (tokenizer(prefix + text, truncation=True, max_length=limit, return_tensors="pt") for text in TEXTS)
    return [model(**own).last_hidden_state[0] for own in tokens]


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ("cls_token", lambda h: h[0]),
        ("max_tokens", lambda h: h.amax(0)),
        ("lasttoken", lambda h: h[-1]),
        ("weightedmean_tokens", lambda h: sum(i * row for i, row in enumerate(h, 1))),
    ],
)
def test_text_is_cut_pooled_and_normalised_as_the_models_files_say(tmp_path, pooling, pool):
    found = embed(text_model(tmp_path, pooling, normalize=True))
    expected = torch.stack([pool(hidden) for hidden in hidden_states(tmp_path, 16)])
    torch.testing.assert_close(found, expected / expected.norm(dim=1, keepdim=True))


@pytest.mark.parametrize(("folder", "prefix", "limit"), [("bert", "", None), ("e5-small-v2", "query: ", 9)])
def test_other_models_take_the_mean_and_e5_its_prefix(tmp_path, folder, prefix, limit):
    found = embed(text_model(tmp_path / folder), limit)
    expected = [hidden.mean(0) for hidden in hidden_states(tmp_path / folder, limit or 32, prefix)]
    torch.testing.assert_close(found, torch.stack(expected))


def test_a_default_prompt_and_a_dense_layer_are_applied(tmp_path):
    from safetensors.torch import save_file

    name, dense = text_model(tmp_path, "mean_tokens"), nn.ModuleDict({"linear": nn.Linear(16, 3)})
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"p": "toy "}, "default_prompt_name": "p"})
    write_json(tmp_path / "modules.json", [{"path": "1_Pooling", "type": "Pooling"}, {"path": "d", "type": "Dense"}])
    layer = {"in_features": 16, "out_features": 3, "bias": True, "activation_function": "torch.nn.Tanh"}
    write_json(tmp_path / "d" / "config.json", layer)
    save_file(dense.state_dict(), tmp_path / "d" / "model.safetensors")
    means = torch.stack([hidden.mean(0) for hidden in hidden_states(tmp_path, 16, "toy ")])
    torch.testing.assert_close(embed(name), dense["linear"](means).tanh())
    write_json(tmp_path / "modules.json", [{"path": "", "type": "sentence_transformers.models.LSTM"}])
    with pytest.raises(UsageError, match="LSTM module"):
        embed(name)


@pytest.mark.parametrize("kind", ["Dinov2", "ViT", "ResNet"])
def test_an_image_backbone_gives_what_the_models_own_classifier_takes(tmp_path, kind):
    from transformers import AutoModelForImageClassification

    options = {"embedding_size": 4, "hidden_sizes": [4, 16], "depths": [1, 1]} if kind == "ResNet" else {}
    (model := Consensus(backbone=image_model(tmp_path, kind, **options), network="linear")).build(images(24))
    pixels, own = torch.rand(3, 3, 24, 24), AutoModelForImageClassification.from_pretrained(tmp_path)
    own.classifier = nn.Flatten()
    normalised = (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    expected = own(normalised, **{"interpolate_pos_encoding": True} if kind == "ViT" else {}).logits[:, :16]
    torch.testing.assert_close(nn.Sequential(*model.preprocessing())(pixels), expected)


@pytest.mark.slow
def test_a_trained_image_model_predicts_and_exports_without_its_folder(tmp_path, tree, cli):
    name = image_model(tmp_path / "dino")
    cli(f"fit --config finetune --model.network {name} --data.root images --data.image_size 8 --trainer.max_epochs 1")
    shutil.rmtree(tmp_path / "dino")
    checkpoint, pixels = "runs/version_0/checkpoints/last.ckpt", torch.rand(3, 3, 8, 8)
    cli(f"export --ckpt_path {checkpoint} --domain art --output art.pt2")
    exported = torch.export.load("art.pt2").module()
    torch.testing.assert_close(exported(pixels), cross_learning.load(checkpoint)(pixels, "art"))


@pytest.mark.parametrize(("name", "side"), [("timm/test_vit", 32), ("torchvision/vit_b_32", 64)])
def test_a_vit_of_fixed_size_takes_another(name, side, monkeypatch):
    from torchvision import models

    monkeypatch.setattr(models, "get_model", lambda *_, **__: models.VisionTransformer(224, 32, 1, 2, 8, 8))
    network, _ = pretrained(name, 5, False, images(side))
    assert network(torch.rand(2, 3, side, side)).shape == (2, 5)
    with pytest.raises(UsageError, match=r"`image_size`.* (160|32)\.$"):
        pretrained(name, 5, False, images(7))


@pytest.mark.parametrize("name", ["googlenet", "squeezenet1_1"])
def test_networks_with_other_heads_train(name):
    network, _ = pretrained(f"torchvision/{name}", 5, False, images(32))
    pixels, classes = torch.randn(4, 3, 32, 32), torch.tensor([0, 1, 3, 4])
    optimizer = torch.optim.Adam(network.train().parameters(), 3e-4)
    for _ in range(12):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(network(pixels), classes)).backward()
        optimizer.step()
    assert loss < 1.2  # chance is 1.6, and the frequencies of the four classes give 1.4
    assert all(weight.grad is not None for weight in network.parameters())


@pytest.mark.parametrize(
    "processor",
    [
        {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True, "do_center_crop": False},
        {"image_processor_type": "EfficientNetImageProcessor", "include_top": True, "image_std": STD},
        {"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": True, "rescale_factor": 1 / 127.5},
    ],
)
def test_an_image_model_gets_the_pixels_that_its_processor_gives(tmp_path, processor):
    from transformers import AutoImageProcessor, AutoModel

    name, pixels = image_model(tmp_path), torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    write_json(tmp_path / "preprocessor_config.json", processor | {"do_resize": False})
    (model := Consensus(backbone=name, network="linear")).build(images(16))
    own = AutoImageProcessor.from_pretrained(tmp_path)(list(pixels.permute(0, 2, 3, 1).numpy()), return_tensors="pt")
    expected = AutoModel.from_pretrained(tmp_path)(**own).pooler_output
    torch.testing.assert_close(nn.Sequential(*model.preprocessing())(pixels / 255), expected, rtol=1e-4, atol=1e-4)


def test_a_processor_that_mixes_the_colours_is_refused(tmp_path):
    name = image_model(tmp_path)
    write_json(
        tmp_path / "preprocessor_config.json",
        {"image_processor_type": "SuperPointImageProcessor", "do_grayscale": True},
    )
    with pytest.raises(UsageError, match="does more than to scale"):
        pretrained(name, 0, True, images(16))


@pytest.mark.parametrize(
    ("file", "change"), [("preprocessor_config.json", {"image_mean": STD}), ("config.json", {"hidden_act": "relu"})]
)
def test_cached_features_follow_the_normalisation_and_the_config(tmp_path, tree, file, change):
    def loss(cache):
        torch.manual_seed(0)
        data, model = DomainFolderDataModule(tree, image_size=8, cache_dir=cache), Consensus(backbone=name)
        (run := trainer()).fit(model, data)
        return run.test(model, data, verbose=False)[0]["test/loss"]

    name = image_model(folder := tmp_path / "dino", **SIZES, image_size=8, patch_size=4, initializer_range=0.5)
    before = loss("cache")
    write_json(folder / file, json.loads((folder / file).read_text()) | change)
    assert loss("cache") == loss("empty") != before


def test_offline_a_file_that_is_not_cached_is_not_taken_for_absent(tmp_path, monkeypatch):
    from huggingface_hub import constants, errors

    expected, repository = embed(text_model(tmp_path / "bert", "cls_token")), tmp_path / "hub" / "models--our--bert"
    shutil.copytree(tmp_path / "bert", snapshot := repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def from_a_mirror(source, path):
        if (snapshot / path).exists():
            return snapshot / path
        (answer := OSError()).response = SimpleNamespace(status_code=404)
        raise errors.LocalEntryNotFoundError("not found") from answer

    with mock.patch("huggingface_hub.hf_hub_download", from_a_mirror):
        embed("hf/our/bert")  # as prepare would
    torch.testing.assert_close(embed("hf/our/bert"), expected)
    (snapshot / "modules.json").unlink()
    with pytest.raises(UsageError, match=r"out of reach.* modules\.json"):
        embed("hf/our/bert")


def test_resampled_positions_get_their_gradient_without_the_kernel_that_is_not_deterministic(tmp_path):
    network, _ = pretrained(image_model(tmp_path), 2, True, images(24))
    pixels, found = torch.randn(2, 3, 24, 8), {}
    for deterministic in (True, False):
        torch.use_deterministic_algorithms(deterministic)
        with torch.autograd.profiler.profile() as profile:
            (gradient,) = torch.autograd.grad(network(pixels).sum(), network.model.embeddings.position_embeddings)
        found[any("bicubic2d_backward" in event.name for event in profile.function_events)] = gradient
    torch.testing.assert_close(found[False], found[True])


def test_a_model_that_does_not_suit_is_refused(tmp_path):
    text, image = text_model(tmp_path / "text"), image_model(tmp_path / "image")
    for problem, attempt in {
        "no model for images": lambda: pretrained(text, 0, True, images(16)),
        "cannot take images of 2 x 2 px.* 16": lambda: pretrained(image, 0, True, images(2)),
        "no model for text": lambda: embed(image),
        "at most 32 tokens": lambda: embed(text, 33),
        "holds no config.json": lambda: embed(f"hf/{tmp_path}"),
    }.items():
        with pytest.raises(UsageError, match=problem):
            attempt()
    config = tmp_path / "text" / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 1', '"num_hidden_layers": 2'))
    with pytest.raises(UsageError, match="would be random"):
        embed(text)
