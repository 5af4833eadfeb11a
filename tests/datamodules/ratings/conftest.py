from tests.structured.conftest import tastes, write_ratings  # noqa: F401
