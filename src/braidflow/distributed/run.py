"""torchrun's own module name, for the same launcher."""

from braidflow.distributed.launch import main

if __name__ == "__main__":
    main()
