import numpy as np
import pytest


@pytest.fixture(scope="session")
def tastes():
    """150 users x 12 items, from -10 to 10 with gaps. Two hidden tastes matter more than an item's popularity."""
    random = np.random.default_rng(0)
    ratings = random.normal(size=(150, 2)) @ random.normal(size=(2, 12)) + 0.5 * random.normal(size=12)
    ratings = (2 * ratings + random.normal(size=ratings.shape)).clip(-10, 10).round(2)
    return np.where(random.random(ratings.shape) < 0.8, ratings, np.nan)


@pytest.fixture(scope="session")
def write_ratings():
    def write(path, ratings, numbered=False):
        """Write a plain CSV with users u0, u1, ... and items i0, i1, ..., or Jester's layout if `numbered`."""
        rated = ~np.isnan(ratings)
        if numbered:
            np.savetxt(path, np.c_[rated.sum(1), np.where(rated, ratings, 99)], fmt="%g", delimiter=",")
        else:
            rows = (f"u{user},i{item},{ratings[user, item]}\n" for user, item in np.argwhere(rated))
            path.write_text("user,item,rating\n" + "".join(rows))
        return path

    return write
