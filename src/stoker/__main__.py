"""`python -m stoker` is the `stoker` command."""

from stoker._cli import main

if __name__ == "__main__":
    main()
