"""Write a large generated set of ratings, on which to time `cross-learning fit`.

python -m benchmarks.ranking_catalogue FILE [--users 100000] [--items 10000] [--ratings 5000000]

Users and items each have 20 hidden tastes. A user takes up the items that are popular and to their taste, and rates
them from 1 to 5 by taste, the item's quality and noise. Users' counts are log-normal, and popularity is Zipf's.
"""

import argparse

import numpy as np
import pandas as pd
import torch

TASTES = 20


def generate(users, items, ratings, seed=0):
    random, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    counts = random.lognormal(sigma=0.8, size=users)
    counts = np.diff(np.r_[0, np.round(counts.cumsum() * ratings / counts.sum())]).astype(int).clip(max=items)
    strengths = torch.arange(1, TASTES + 1) ** -0.25
    of_users, of_items = (torch.randn(size, TASTES, generator=generator) * strengths for size in (users, items))
    popularity, quality = -0.8 * torch.arange(10, items + 10).log(), 0.4 * torch.randn(items, generator=generator)
    frames = []
    for start in range(0, users, 500):
        taste, wanted = of_users[start : start + 500] @ of_items.T / 2, counts[start : start + 500]
        gumbel = -(-torch.rand(taste.shape, generator=generator).log()).log()  # so that the top k are a weighted sample
        taken = (taste + popularity + gumbel).topk(int(wanted.max())).indices.numpy()
        rows, places = (np.arange(taken.shape[1]) < wanted[:, None]).nonzero()
        columns = taken[rows, places]
        stars = 3 + (0.5 * taste[rows, columns] + quality[columns]).numpy() + 0.8 * random.normal(size=len(rows))
        frame = {"user": start + rows, "item": columns, "rating": stars.round().clip(1, 5).astype(int)}
        frames.append(pd.DataFrame(frame | {"timestamp": random.integers(10**9, 2 * 10**9, len(rows))}))
    return pd.concat(frames)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    for name, default in (("users", 100_000), ("items", 10_000), ("ratings", 5_000_000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    generate(arguments.users, arguments.items, arguments.ratings).to_csv(arguments.file, index=False)


if __name__ == "__main__":
    main()
