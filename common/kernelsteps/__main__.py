"""`python -m kernelsteps` is the `kernelsteps` command."""

from kernelsteps.cli import main

if __name__ == "__main__":
    main()
