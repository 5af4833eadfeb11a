"""`python -m cross_learning`, which is how torchrun starts the command."""

from cross_learning.cli import main

if __name__ == "__main__":
    main()
