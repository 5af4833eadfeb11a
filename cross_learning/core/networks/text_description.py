"""How an hf/ model reads and pools text, from its own files and those that sentence-transformers adds."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from cross_learning.core.networks import hub
from cross_learning.errors import require

_USUAL_TOKENS = 512  # for a model that states no limit
_POOLINGS = {  # in the order in which sentence-transformers joins them
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_E5 = re.compile(r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?")


def file_of(name: str, path: str) -> str | None:
    """Where one of a model's files lies, or None if the model is known to lack it."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if Path(source := hub.source_of(name)).is_dir():
        return str(file) if (file := Path(source, path)).is_file() else None
    try:
        return hf_hub_download(source, path)
    except errors.EntryNotFoundError as error:
        response = getattr(error.__cause__ or error, "response", None)
    if try_to_load_from_cache(source, path) is None:  # so the cache has no note that there is no such file
        require(
            response is not None and response.status_code == 404,
            f"The hub is out of reach, and the cache does not know whether {name} has a {path}, which would change "
            "its features. Run cross-learning prepare with a network first, or name a folder that holds the model.",
        )
        snapshot = Path(str(try_to_load_from_cache(source, "config.json"))).parent
        note = snapshot.parents[1] / ".no_exist" / snapshot.name / path  # which the client omits after a mirror's 404
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    return None


def _read(name: str, path: str) -> Any:
    found = file_of(name, path)
    return {} if found is None else json.loads(Path(found).read_bytes())


def describe_for_text(name: str) -> hub.Description:
    """The architecture, the tokenizer, the prefix, the limits on tokens, and what follows the last layer."""
    from transformers import AutoTokenizer

    config = hub.stored_config(name)
    require(
        '"vocab_size"' in config, f"{name} is no model for text. Name one that is, such as hf/intfloat/e5-small-v2."
    )
    file_of(name, "tokenizer_config.json")  # which transformers would silently do without, offline
    tokenizer: Any = AutoTokenizer.from_pretrained(hub.source_of(name), trust_remote_code=False)
    require(
        len(tokenizer) > len(tokenizer.all_special_ids),
        f"{name} has no tokenizer. Save the tokenizer into the model's folder too.",
    )
    entries, settings = json.loads(config), _read(name, "sentence_bert_config.json")
    entries = entries.get("text_config", entries)
    limits = (tokenizer.model_max_length, entries.get("max_position_embeddings"), entries.get("n_positions"))
    most = min((limit for limit in limits if limit and 0 < limit < 10**9), default=_USUAL_TOKENS)
    return {
        "name": name,
        "config": config,
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "prefix": (prefix := _prefix(name)),
        "lower": bool(settings.get("do_lower_case")),
        "most_tokens": most,
        "usual_tokens": min(most, settings.get("max_seq_length") or most),
        **_after_the_last_layer(name, prefix, "lasttoken" if entries["model_type"] == "clip_text_model" else "mean"),
    }


def _prefix(name: str) -> str:
    """The default prompt. E5's files state none, and its authors ask for "query: " wherever it gives features."""
    settings = _read(name, "config_sentence_transformers.json")
    if default := settings.get("default_prompt_name"):
        return settings["prompts"][default]
    return "query: " if _E5.fullmatch(Path(name).name.lower()) else ""


def _after_the_last_layer(name: str, prefix: str, usual_pooling: str) -> dict[str, Any]:
    found: dict[str, Any] = {"pooling": [usual_pooling], "dense": [], "normalize": False}
    for module in _read(name, "modules.json"):
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            options = _read(name, f"{folder}/config.json")
            modes = options.get("pooling_mode") or [
                m for key, m in _POOLINGS.items() if options.get(f"pooling_mode_{key}")
            ]
            found["pooling"] = [modes] if isinstance(modes, str) else modes
            known = set(found["pooling"]) <= set(_POOLINGS.values()) and (
                options.get("include_prompt", True) or not prefix
            )
        elif kind == "Dense":
            options = _read(name, f"{folder}/config.json")
            activation = options["activation_function"].rpartition(".")[2]
            sizes = [options["in_features"], options["out_features"], options["bias"]]
            found["dense"].append({"folder": folder, "linear": sizes, "tanh": activation == "Tanh"})
            known = activation in ("Tanh", "Identity") and not found["normalize"]
        else:
            found["normalize"] |= kind == "Normalize"
            known = kind in ("Transformer", "Normalize")
        require(known, f"{name} has a {kind} module of a kind that is not supported. Use another model.")
    return found
