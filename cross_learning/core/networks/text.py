"""Encoders for a table's text columns.

The inputs are a dict with the rows first. "features" holds the other columns. "text" is UTF-8 of shape (rows, columns,
bytes), padded with zeros. `Tokenize` turns it into "tokens", padded with -1. For a frozen encoder the data may serve
cached "embeddings" in its place.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cross_learning.core.networks import hub
from cross_learning.core.networks.building import probe
from cross_learning.core.networks.pretrained import FrozenBackbone, described, loading
from cross_learning.core.networks.text_description import describe_for_text, file_of
from cross_learning.errors import require

Inputs = dict[str, Tensor]
_TOKENS_AT_ONCE = {"cpu": 2048}  # which stay in the processor's cache
_TOKENS_ON_AN_ACCELERATOR = 32768


class Tokenizer:
    """A model's prefix and tokenizer. Texts are cut at `max_tokens`, or else where the model usually cuts them."""

    def __init__(self, about: hub.Description, max_tokens: int | None) -> None:
        import tokenizers

        limit, most = max_tokens or about["usual_tokens"], about["most_tokens"]
        require(limit <= most, f"{about['name']} reads at most {most} tokens. Lower `max_tokens`, or leave it out.")
        self._prefix, self._lower = about["prefix"], about["lower"]
        self._tokenizer = tokenizers.Tokenizer.from_str(about["tokenizer"])
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(limit)
        settings = [limit, *(about[key] for key in ("tokenizer", "prefix", "lower", "pooling", "normalize"))]
        self.identity = hashlib.sha256(json.dumps(settings).encode()).hexdigest()

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """(texts, tokens), padded with -1. An empty text gets one token even if the model adds none of its own."""
        texts = [(self._prefix + text).lower() if self._lower else self._prefix + text for text in texts]
        rows = [torch.tensor(found.ids or [0]) for found in self._tokenizer.encode_batch(texts)]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)


class Tokenize(nn.Module):
    """Normalises the features and tokenises the text. Where one text column is all there is, it takes strings too."""

    def __init__(self, tokenizer: Tokenizer, normalize: Any, columns: int) -> None:
        super().__init__()
        self.tokenizer, self.normalize, self.columns = tokenizer, normalize, columns

    def forward(self, inputs: Inputs | Sequence[str]) -> Inputs:
        scale = self.normalize.scale
        if not isinstance(inputs, dict):
            require(
                isinstance(inputs, list | tuple) and self.columns == 1 and not len(scale),
                "Only a model with one text column and no other takes texts, as a list. Use an estimator, or predict.",
            )
            tokens = self.tokenizer(inputs)[:, None]
            return {"tokens": tokens.to(scale.device), "features": scale.new_empty(len(inputs), 0)}
        features = {"features": self.normalize(inputs["features"])}
        if "text" not in inputs:
            return inputs | features
        cells = inputs["text"].flatten(0, 1).cpu().numpy()
        tokens = self.tokenizer([cell.tobytes().rstrip(b"\0").decode(errors="ignore") for cell in cells])
        return features | {"tokens": tokens.unflatten(0, (-1, self.columns)).to(scale.device)}


def _pooled(hidden: Tensor, real: Tensor, mode: str) -> Tensor:
    if mode == "cls":
        return hidden[:, 0]
    if mode == "lasttoken":
        return hidden[torch.arange(len(hidden), device=hidden.device), real.sum(1) - 1]
    if mode == "max":
        return hidden.masked_fill(~real[..., None], -torch.inf).amax(1)
    weights = (real.cumsum(1) * real if mode == "weightedmean" else real)[..., None].to(hidden.dtype)
    return (hidden * weights).sum(1) / weights.sum(1) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)


class TextEncoder(nn.Module):
    """From (texts, tokens) to the model's own embeddings."""

    def __init__(self, about: hub.Description, download: bool) -> None:
        from safetensors.torch import load_file

        super().__init__()
        self.model, self.dense = hub.model_of(about, download, "text_model"), nn.Sequential()
        self.model.config.use_cache = False
        self.pooling, self.normalized = about["pooling"], about["normalize"]
        for layer in about["dense"]:
            self.dense.extend([linear := nn.Linear(*layer["linear"]), nn.Tanh() if layer["tanh"] else nn.Identity()])
            if download:
                weights = load_file(str(file_of(about["name"], f"{layer['folder']}/model.safetensors")))
                linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
        self.width = probe(self, torch.ones(2, 4, dtype=torch.int64)).shape[1]

    def forward(self, tokens: Tensor) -> Tensor:
        real = tokens >= 0
        outputs = self.model(input_ids=tokens.clamp_min(0), attention_mask=real.long(), return_dict=True)
        pooled = self.dense(torch.cat([_pooled(outputs.last_hidden_state, real, mode) for mode in self.pooling], 1))
        return functional.normalize(pooled) if self.normalized else pooled


def text_encoder(name: str, download: bool, spec: dict[str, Any]) -> tuple[TextEncoder, Tokenizer]:
    """A model by name and its tokenizer. Without `download` its weights are random, for a checkpoint to replace."""
    with loading(name):
        about = described(name, spec, describe_for_text)
        tokenizer = Tokenizer(about, spec["max_tokens"])
        return TextEncoder(about, download), tokenizer


class TextNetwork(nn.Module):
    """An encoder that trains, and a linear head on its embedding of each text column and on the other features."""

    def __init__(self, encoder: TextEncoder, columns: int, features: int, num_outputs: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(columns * encoder.width + features, num_outputs)
        self._gain = encoder.width**0.5 if encoder.normalized else 1.0  # to about the size of the other features

    def forward(self, inputs: Inputs) -> Tensor:
        embeddings = []
        for tokens in inputs["tokens"].unbind(1):
            embeddings.append(self.encoder(tokens[:, (tokens >= 0).any(0)]) * self._gain)
        return self.head(torch.cat([*embeddings, inputs["features"]], 1))


class TextBackbone(FrozenBackbone):
    """A frozen encoder. It gives each text column's embedding, standardised, followed by the other features."""

    mean: Tensor
    spread: Tensor
    calibrated: Tensor

    def __init__(self, encoder: TextEncoder, tokenizer: Tokenizer, columns: int) -> None:
        super().__init__(encoder)
        self.tokenizer, self.width = tokenizer, encoder.width
        self.register_buffer("mean", torch.zeros(columns, encoder.width))
        self.register_buffer("spread", torch.ones(columns, 1))
        self.register_buffer("calibrated", torch.tensor(False))

    def calibrate(self, embeddings: Tensor) -> None:
        """Centre on the training rows. One scale for all of an embedding's numbers keeps its geometry."""
        variance, mean = torch.var_mean(embeddings, 0, correction=0)
        spread = variance.mean(1, keepdim=True).sqrt()
        self.mean.copy_(mean)
        self.spread.copy_(spread.where(spread > 1e-4 * mean.norm(dim=1, keepdim=True), 1))  # unless all are alike
        self.calibrated.fill_(True)

    @torch.no_grad()
    def _embed(self, tokens: Tensor) -> Tensor:
        """In batches of about one length, so that little of the work is spent on padding."""
        lengths, order = (tokens >= 0).sum(1).sort(descending=True, stable=True)
        budget = _TOKENS_AT_ONCE.get(tokens.device.type, _TOKENS_ON_AN_ACCELERATOR)
        embeddings, start = self.mean.new_empty(len(tokens), self.width), 0
        while start < len(tokens):
            rows = order[start : start + max(1, budget // (longest := int(lengths[start])))]
            embeddings[rows] = self.network.eval()(tokens[rows, :longest]).to(embeddings)
            start += len(rows)
        return embeddings

    def embed(self, texts: Sequence[str]) -> Tensor:
        """The model's own embeddings, on the CPU."""
        return self._embed(self.tokenizer(texts).to(self.mean.device)).cpu()

    def forward(self, inputs: Any) -> Tensor:
        if (embeddings := inputs.get("embeddings")) is None:
            embeddings = self._embed(inputs["tokens"].flatten(0, 1)).view(-1, *self.mean.shape)
        return torch.cat([((embeddings - self.mean) / self.spread).flatten(1), inputs["features"]], 1)

    def identity(self, *before: nn.Module) -> str:
        return super().identity(*before) + self.tokenizer.identity
