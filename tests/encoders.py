"""Tiny random hf/ models in folders, and a table of reviews in their vocabulary."""

import json

import numpy as np
import pandas as pd
import torch

GOOD, BAD, OTHER = ["good", "fine", "great"], ["bad", "poor", "awful"], ["the", "a", "book", "toy", "is", "was", "very"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
MEAN, STD = [0.2, 0.4, 0.6], [0.5, 0.25, 0.125]


def write_json(path, value):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(json.dumps(value))


def text_model(folder, pooling=None, normalize=False, seed=0):
    """A BERT for 32 tokens. With a `pooling` it has the files of sentence-transformers, which set a limit of 16."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", ":", *GOOD, *BAD, *OTHER]
    torch.manual_seed(seed)
    BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=32, **SIZES)).save_pretrained(folder)
    BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    if pooling:
        kinds = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalize else {})
        modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds.items()]
        write_json(folder / "modules.json", modules)
        write_json(folder / "1_Pooling" / "config.json", {f"pooling_mode_{pooling}": True})
        write_json(folder / "sentence_bert_config.json", {"max_seq_length": 16})
    return f"hf/{folder}"


def image_model(folder, kind="Dinov2", **options):
    """A model for 16 px. A ViT is stored with a classifier and no pooler, as published ones are."""
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**options or SIZES | {"image_size": 16, "patch_size": 4})
    getattr(transformers, f"{kind}ForImageClassification")(config).save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "image_mean": MEAN, "image_std": STD, "size": 16}
    write_json(folder / "preprocessor_config.json", processor)
    return f"hf/{folder}"


def reviews(rows=90, shops=("books", "toys"), seed=0):
    """Only the review tells the rating."""
    rng = np.random.default_rng(seed)
    liked = rng.random(rows) < 0.5
    texts = [" ".join([*rng.choice(OTHER, rng.integers(2, 7)), *rng.choice(GOOD if y else BAD, 3)]) for y in liked]
    columns = {"shop": np.resize(shops, rows), "review": texts, "title": rng.choice(OTHER, rows)}
    return pd.DataFrame(columns | {"price": rng.normal(500, 90, rows).round(), "rating": np.where(liked, "up", "down")})
