"""`python -m unattn`."""

from unattn.cli import main

if __name__ == "__main__":
    main()
