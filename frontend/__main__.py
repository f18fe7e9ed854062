"""`python -m gemmery`."""

from gemmery.cli import main

if __name__ == "__main__":
    main()
